//! The envelope, and the layouts, selections and handles inside it.

#![no_main]

use memory::engine::wire::{Codec, Format, Reader, Writer};
use memory::engine::{Geometry, Segment, Selection, ShareHandle};
use memory::{Access, Layout, Location, Result, Window};

const FORMAT: Format = Format {
    tag: *b"FUZZ",
    version: 1,
    name: "fuzzed message",
    limit: 2048,
};
/// A selection of a few bytes can name billions of segments.
const SEGMENTS: usize = 64;
const PARTS: usize = 1 << 16;

libfuzzer_sys::fuzz_target!(init: fuzz::sow(seeds()), |bytes: &[u8]| {
    if let Ok(payload) = FORMAT.open(bytes) {
        assert_eq!(FORMAT.envelope_bytes(bytes).unwrap(), bytes.len());
        _ = handle(payload);
    }
    _ = selection(Reader::new(FORMAT.name, bytes));
});

fn handle(mut reader: Reader<'_>) -> Result<()> {
    let whole = reader.clone().rest();
    let (name, access, location) = (
        reader.str()?,
        reader.get::<Access>()?,
        reader.get::<Location>()?,
    );
    let (layout, handle) = (reader.get::<Layout>()?, ShareHandle::decode(&mut reader)?);
    reader.finish()?;
    let mut again = Vec::new();
    let mut writer = Writer::new(&mut again);
    writer.bytes(name.as_bytes()).put(&access);
    handle.encode(writer.put(&location).put(&layout));
    assert_eq!(again, whole);
    Ok(())
}

/// What is accepted lies inside the pool, and means the same after another trip over the wire.
fn selection(mut reader: Reader<'_>) -> Result<()> {
    let layout = reader.get::<Layout>()?;
    let selection = Selection::decode(&Geometry::uniform(layout), &mut reader)?;
    // Parts that touch are merged one by one, which takes as long as there are parts.
    if layout.parts().saturating_mul(selection.ids().len()) > PARTS {
        return Ok(());
    }
    let len = selection.len();
    let cut = reader.usize().unwrap_or(0) % len.saturating_add(1);
    for range in [0..len, cut..len, 0..cut, len.saturating_sub(SEGMENTS)..len] {
        let segments: Vec<Segment> = selection.segments(range.clone()).take(SEGMENTS).collect();
        for segment in &segments {
            assert!(segment.region < layout.regions() && segment.len > 0);
            assert!(segment.offset + segment.len <= layout.region_bytes());
        }
        let covered: usize = segments.iter().map(|segment| segment.len).sum();
        assert!(covered == range.len() || (segments.len() == SEGMENTS && covered < range.len()));

        let mut bytes = Vec::new();
        selection.encode(range.clone(), &mut Writer::new(&mut bytes));
        let again = Selection::decode(
            &Geometry::uniform(layout),
            &mut Reader::new(FORMAT.name, &bytes),
        )
        .unwrap();
        assert_eq!(again.len(), range.len());
        assert!(again.segments(0..again.len()).take(SEGMENTS).eq(segments));
    }
    Ok(())
}

fn seeds() -> Vec<Vec<u8>> {
    let layouts = [
        Layout::paged(16, 64),
        Layout::paged(16, 64).with_parts(2).with_regions(3),
        Layout::paged(16, 64).with_parts(2).with_strides(256, 96),
    ];
    let windows = [
        Window::all(),
        Window::all().parts(0..1).runs(4..12, 16, 3).bytes(5..60),
    ];
    let mut seeds = Vec::new();
    for layout in layouts {
        seeds.push(FORMAT.seal(|writer| {
            writer.bytes(b"name").put(&Access::Read);
            writer.put(&Location::Cuda(1)).put(&layout);
            writer.u32(1).u32(2).u64(3).usize(4096);
        }));
        for ids in [[3, 4, 5], [9, 0, 15]] {
            for window in &windows {
                let mut selection = Selection::blocks(&layout, &ids).unwrap();
                selection.set_window(window).unwrap();
                let mut bytes = Vec::new();
                let mut writer = Writer::new(&mut bytes);
                selection.encode(0..selection.len(), writer.put(&layout));
                writer.usize(17);
                seeds.push(bytes);
            }
        }
    }
    seeds
}
