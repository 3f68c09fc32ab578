// A killed process, in slow motion.
//
// Linux stops its threads, and then takes its mappings and closes its files, in no promised order.
// Its work on the GPU goes on until the driver's own files have closed.

#include "simulator.h"

#include <dirent.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic int parked;

static void park(int number) {
    (void)number;
    for (parked = gettid();;) pause();
}

// Dies but for the paused GPU's copies, and stops. When it is continued they run, and it is gone.
uint64_t simulator_die(void) {
    // A parked thread may hold any lock of the C library, so all is looked up first.
    enum { MAX = 256 };
    int threads[MAX], thread_count = 0, mapping_count = 0;
    char *mappings[MAX][2], line[4096];
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; thread_count < MAX && (task = readdir(tasks));)
        if (atoi(task->d_name) && atoi(task->d_name) != gettid()) threads[thread_count++] = atoi(task->d_name);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (mapping_count < MAX && fgets(line, sizeof line, maps)) {
        void **ends = (void **)mappings[mapping_count];
        mapping_count += strstr(line, "/memfd:") && sscanf(line, "%p-%p", &ends[0], &ends[1]) == 2;
    }

    seize_streams();
    hold_memory();
    signal(SIGUSR2, park);
    for (int i = 0; i < thread_count; i++) {
        tgkill(getpid(), threads[i], SIGUSR2);
        // One that blocks the signal is left running.
        for (int waits = 0; waits < 2000 && parked != threads[i] && !tgkill(getpid(), threads[i], 0); waits++)
            usleep(1000);
    }
    // UCX hooks munmap, and takes locks there.
    for (int i = 0; i < mapping_count; i++) syscall(SYS_munmap, mappings[i][0], mappings[i][1] - mappings[i][0]);
    for (int file = 3; file < 4096; file++) close(file);

    raise(SIGSTOP);
    run_seized_copies();
    return raise(SIGKILL);
}
