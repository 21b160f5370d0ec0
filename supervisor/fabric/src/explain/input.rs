//! Makes a file UTF-8, more or less, whatever it was compressed or encoded with.

use std::io::{self, Cursor, Read};

use flate2::read::MultiGzDecoder;

const SNIFFED: u64 = 256;
const OTHER_ARCHIVES: [(&[u8], &str); 4] = [
    (b"\x28\xb5\x2f\xfd", "zstdcat"),
    (b"\xfd7zXZ\0", "xzcat"),
    (b"BZh91AY", "bzcat"),
    (b"PK\x03\x04", "unzip -p"),
];

type Source<'a> = Box<dyn Read + 'a>;

pub fn decode<'a>(file: impl Read + 'a) -> io::Result<Source<'a>> {
    let (mut start, mut source) = sniff(file);
    if start.starts_with(b"\x1f\x8b") {
        (start, source) = sniff(MultiGzDecoder::new(source));
    }
    if let Some((_, tool)) = OTHER_ARCHIVES.iter().find(|(magic, _)| start.starts_with(magic)) {
        let fix = format!("only gzip is unpacked: use `{tool} FILE | supervisor explain -`");
        return Err(io::Error::new(io::ErrorKind::Unsupported, fix));
    }
    // Without a mark, UTF-16 shows by the zero in every other byte.
    let mostly = |unit: fn(&[u8]) -> bool| {
        start.chunks_exact(2).filter(|it| unit(it)).count() * 4 > start.len()
    };
    let unit = if start.starts_with(b"\xff\xfe") || mostly(|it| it[0] != 0 && it[1] == 0) {
        u16::from_le_bytes
    } else if start.starts_with(b"\xfe\xff") || mostly(|it| it[0] == 0 && it[1] != 0) {
        u16::from_be_bytes
    } else {
        return Ok(source);
    };
    Ok(Box::new(Utf16 { source, unit, raw: Vec::new(), text: Cursor::default() }))
}

/// The first bytes, and the whole again. An error waits until the reader comes to it.
fn sniff<'a>(mut source: impl Read + 'a) -> (Vec<u8>, Source<'a>) {
    let mut start = Vec::new();
    let rest: Source = match source.by_ref().take(SNIFFED).read_to_end(&mut start) {
        Ok(_) => Box::new(source),
        Err(error) => Box::new(Failing(Some(error))),
    };
    (start.clone(), Box::new(Cursor::new(start).chain(rest)))
}

struct Failing(Option<io::Error>);

impl Read for Failing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

struct Utf16<'a> {
    source: Source<'a>,
    unit: fn([u8; 2]) -> u16,
    raw: Vec<u8>,
    text: Cursor<Vec<u8>>,
}

impl Read for Utf16<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.text.position() == self.text.get_ref().len() as u64 {
            self.raw.clear();
            self.source.by_ref().take(64 << 10).read_to_end(&mut self.raw)?;
            let units = self.raw.as_chunks().0.iter().map(|&pair| (self.unit)(pair));
            let text: String = char::decode_utf16(units).map(|it| it.unwrap_or('?')).collect();
            self.text = Cursor::new(text.into_bytes());
        }
        self.text.read(out)
    }
}
