#!/usr/bin/env python3
"""Compiles memory/src/cuda/kernel.cu to kernel.ptx, and assembles that for several GPUs.

It needs no GPU: it installs NVIDIA's compiler wheels into .native/cuda. With --check it fails
if the committed PTX differs, and writes nothing.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "memory/src/cuda/kernel.cu"
PTX = SOURCE.with_suffix(".ptx")
TOOLS = ROOT / ".native/cuda"
# A driver reads no PTX that is newer than itself, so the compiler is that of the oldest driver.
WHEELS = ["nvidia-cuda-nvrtc-cu12==12.0.140", "nvidia-cuda-nvcc-cu12==12.9.86"]
OLDEST_GPU = "60"
GPUS = [OLDEST_GPU, "70", "80", "90", "100", "120"]


def compile_to_ptx(source: bytes) -> bytes:
    folder = TOOLS / "nvidia/cuda_nvrtc/lib"
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(str(folder / "libnvrtc.so.12"))
    program = ctypes.c_void_p()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None):
        sys.exit("update-kernel: NVRTC did not start")

    def output(name: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{name}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{name}"](program, text)
        return text.value

    options = (ctypes.c_char_p * 1)(f"--gpu-architecture=compute_{OLDEST_GPU}".encode())
    if nvrtc.nvrtcCompileProgram(program, len(options), options):
        sys.exit(output("ProgramLog").decode())
    header = (
        f"// Made by scripts/update-kernel.py from kernel.cu, CRC-32 {zlib.crc32(source):08x}.\n"
    )
    return header.encode() + output("PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check

    ptxas = TOOLS / "nvidia/cuda_nvcc/bin/ptxas"
    if not ptxas.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(TOOLS), *WHEELS], check=True)
    ptx = compile_to_ptx(SOURCE.read_bytes())
    if not check:
        PTX.write_bytes(ptx)
    elif ptx != PTX.read_bytes():
        sys.exit("update-kernel: kernel.ptx is out of date")
    for gpu in GPUS:
        strict = ["--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"]
        command = [str(ptxas), *strict, f"--gpu-name=sm_{gpu}", "-o", os.devnull, str(PTX)]
        subprocess.run(command, check=True)
        print(f"kernel.ptx assembles for sm_{gpu}")


if __name__ == "__main__":
    main()
