//! The kernel and its plan against a reference that takes one byte at a time.

use fastrand::Rng;
use memory::cuda::Gpu;
use memory::cuda::engine::{Extent, start_copy};
use memory::{Device, Layout, Lease, Location, Pool, Private, Wait, Window};
use support::pattern;

use crate::copies::read_with_the_driver;
use crate::harness::{download, filled, gpu, is_simulated, on_gpu, scattered, simulator};

const ARENA: usize = 1 << 20;

/// A random layout at a random alignment, some of its blocks, and a window on them.
#[derive(Debug)]
struct Side {
    layout: Layout,
    starts: Vec<usize>,
    ids: Vec<u32>,
    window: Window,
    /// Where in the arena each selected byte is.
    places: Vec<usize>,
}

impl Side {
    fn random(random: &mut Rng) -> Self {
        let unit = [1, 2, 4, 16, 16][random.usize(..5)];
        let longest = [8, 300, 9000][random.usize(..3)];
        let part = random.usize(1..longest).next_multiple_of(unit);
        let (blocks, parts, regions) = (random.usize(1..9), random.usize(1..4), random.usize(1..4));
        let inner = part + unit * random.usize(..3);
        let (block_stride, part_stride) = match random.bool() {
            true => (inner, inner * blocks + unit * random.usize(..3)),
            false => (inner * parts + unit * random.usize(..3), inner),
        };
        let layout = Layout::paged(blocks, part)
            .with_parts(parts)
            .with_regions(regions)
            .with_strides(block_stride, part_stride);
        let mut starts: Vec<_> = (0..regions)
            .map(|region| region * (ARENA / 4) + unit * random.usize(..17))
            .collect();
        random.shuffle(&mut starts);

        let count = random.usize(1..=blocks);
        let ids = match random.bool() {
            true => scattered(random, blocks, count),
            false => ((blocks - count) as u32..blocks as u32).collect(),
        };
        let first_part = random.usize(..parts * regions);
        let chosen = first_part..random.usize(first_part + 1..=parts * regions);
        let (mut offset, mut run, mut stride, mut runs) = (0, part, part, 1);
        if random.bool() {
            runs = random.usize(1..=5.min(part / unit));
            stride = part / unit / runs * unit;
            run = unit * random.usize(1..=stride / unit);
            offset = unit * random.usize(..=(stride - run) / unit);
        }

        let mut places = Vec::new();
        for &id in &ids {
            for part in chosen.clone() {
                let base =
                    starts[part / parts] + part % parts * part_stride + id as usize * block_stride;
                for start in (0..runs).map(|index| base + offset + index * stride) {
                    places.extend(start..start + run);
                }
            }
        }
        let window = Window::all()
            .parts(chosen)
            .runs(offset..offset + run, stride, runs);
        Self {
            layout,
            starts,
            ids,
            window,
            places,
        }
    }

    fn narrow(&mut self, random: &mut Rng, len: usize) {
        let skip = if random.bool() {
            random.usize(..=self.places.len() - len)
        } else {
            0
        };
        self.window = self.window.clone().bytes(skip..skip + len);
        self.places = self.places[skip..skip + len].to_vec();
    }

    fn lease(&self, arena: &Pool<Private, Device>) -> Lease<Private, Device> {
        let base = arena.as_raw().next().unwrap().cast::<u8>();
        let region = |&start| {
            let start = base.map_addr(|address| address.saturating_add(start));
            std::ptr::NonNull::slice_from_raw_parts(start, self.layout.region_bytes())
        };
        let regions: Vec<_> = self.starts.iter().map(region).collect();
        // SAFETY: disjoint parts of the arena, which the test uses only between this pool's copies.
        let pool = unsafe {
            Pool::from_raw_parts(self.layout, Location::Cuda(0), &regions, arena.clone())
        };
        let mut lease = pool.unwrap().lease(&self.ids).unwrap();
        lease.set_window(self.window.clone()).unwrap();
        lease
    }
}

fn arena(gpu: &Gpu, seed: u64) -> Pool<Private, Device> {
    let pool = gpu.pool(Layout::paged(1, ARENA)).unwrap();
    filled(pool.lease_all().unwrap(), seed);
    pool
}

fn contents(arena: &Pool<Private, Device>) -> Vec<u8> {
    read_with_the_driver(arena.as_raw().next().unwrap().addr().get(), ARENA)
}

#[test]
fn any_two_selections_copy_like_the_reference_and_touch_nothing_else() {
    on_gpu(&[], || {
        let gpu = gpu();
        let (from, to) = (arena(&gpu, 1), arena(&gpu, 2));
        let (original, mut expected) = (pattern::bytes(1, ARENA), pattern::bytes(2, ARENA));
        for seed in 0..1500 {
            let random = &mut Rng::with_seed(seed);
            let (mut source, mut target) = (Side::random(random), Side::random(random));
            let most = source.places.len().min(target.places.len());
            let len = if random.bool() {
                most
            } else {
                random.usize(..=most)
            };
            source.narrow(random, len);
            target.narrow(random, len);

            gpu.copy(source.lease(&from), target.lease(&to))
                .wait()
                .unwrap();
            for (&from, &to) in source.places.iter().zip(&target.places) {
                expected[to] = original[from];
            }
            let found = contents(&to);
            assert!(
                found == expected,
                "seed {seed}: {:?} to {:?}",
                source.window,
                target.window
            );
        }
    });
}

#[test]
fn a_batch_of_120000_scattered_blocks_is_one_launch_and_a_longer_one_still_arrives() {
    on_gpu(&[], || {
        let (gpu, random) = (gpu(), &mut Rng::with_seed(3));
        let layout = Layout::paged(400_000, 12);
        let [from, to] = [(); 2].map(|()| gpu.pool::<Private>(layout).unwrap());
        for (count, expected_launches) in [(120_000, 1), (300_000, 3)] {
            let source = filled(from.lease(&scattered(random, 400_000, count)).unwrap(), 4);
            let target = to.lease(&scattered(random, 400_000, count)).unwrap();
            let launches = || is_simulated().then(|| simulator(c"simulator_launches"));
            let before = launches();
            let (_, target) = gpu.copy(source, target).wait().unwrap();
            assert_eq!(launches(), before.map(|before| before + expected_launches));
            pattern::check(4, &download(target, count * 12));
        }
    });
}

#[test]
fn blocks_beyond_four_gibibytes_are_reached() {
    on_gpu(&[], || {
        let layout = Layout::paged(3, 5000).with_strides(2200 << 20, 0);
        let pool = gpu().pool::<Private>(layout).unwrap();
        filled(pool.lease(&[2, 0]).unwrap(), 5);
        let address = pool.as_raw().next().unwrap().cast::<u8>().addr().get() + (4400 << 20);
        pattern::check(5, &read_with_the_driver(address, 5000));
    });
}

#[test]
fn listed_runs_copy_like_the_reference_however_many_there_are() {
    on_gpu(&[], || {
        let gpu = gpu();
        let (from, to) = (arena(&gpu, 1), arena(&gpu, 2));
        let (original, mut expected) = (pattern::bytes(1, ARENA), pattern::bytes(2, ARENA));
        for (seed, longest) in (0..).zip([40, 700, 30_000].repeat(3).into_iter().chain([3])) {
            let random = &mut Rng::with_seed(seed);
            // Disjoint runs, some of them empty, that hold a quarter of the arena.
            let mut side = |pool: &Pool<Private, Device>| {
                let (mut runs, mut start, mut left) = (Vec::new(), 0, ARENA / 4);
                while left > 0 {
                    let len = random.usize(..longest).min(left);
                    runs.push(start..start + len);
                    (start, left) = (start + len + random.usize(..=len), left - len);
                }
                random.shuffle(&mut runs);
                let base = pool.as_raw().next().unwrap().as_ptr().cast::<u8>();
                let spans = runs
                    .iter()
                    .map(|run| (base.wrapping_add(run.start), run.len()));
                (
                    Extent::of_spans(pool.location(), spans),
                    runs.into_iter().flatten(),
                )
            };
            let ((source, sources), (target, targets)) = (side(&from), side(&to));
            let (sender, ended) = std::sync::mpsc::channel();
            // SAFETY: the runs are inside the arenas, which are left alone until the copy ends.
            unsafe { start_copy(&gpu, source, target, move |end| sender.send(end).unwrap()) }
                .unwrap();
            ended.recv().unwrap().unwrap();
            sources
                .zip(targets)
                .for_each(|(from, to)| expected[to] = original[from]);
            assert!(contents(&to) == expected, "seed {seed}");
        }
    });
}
