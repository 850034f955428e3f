//! The input file, which is read twice: once to check it, once to send it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek},
    path::Path,
};

use anyhow::Context;
use encoding_rs_io::DecodeReaderBytesBuilder;
use same_file::Handle;

/// The longest line of input, in bytes.
pub(super) const LONGEST_LINE: usize = 64 << 20;

pub(super) struct Input {
    pub(super) name: String,
    origin: Handle,
    /// A copy of an input that cannot be read twice, such as a pipe.
    spool: Option<File>,
}

impl Input {
    pub(super) fn open(path: &Path) -> anyhow::Result<Self> {
        let is_stdin = path == "-";
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let context = || format!("cannot read {name}");
        let origin = if is_stdin { Handle::stdin() } else { Handle::from_path(path) };
        let origin = origin.with_context(context)?;
        let mut spool = None;
        if is_stdin || !origin.as_file().metadata().with_context(context)?.is_file() {
            let copy = spool.insert(tempfile::tempfile().context("cannot make a temporary file")?);
            io::copy(&mut origin.as_file(), copy).with_context(context)?;
        }
        Ok(Self { name, origin, spool })
    }

    /// Whether `path` leads to this very file, by whatever name or link.
    pub(super) fn is_at(&self, path: &Path) -> bool {
        path.is_file() && Handle::from_path(path).is_ok_and(|other| other == self.origin)
    }

    /// The lines from the start, in UTF-8.
    pub(super) fn lines(&self) -> io::Result<Lines<impl Read + '_>> {
        let mut file = self.spool.as_ref().unwrap_or(self.origin.as_file());
        file.rewind()?;
        // Bad UTF-8 passes through to be reported, where replacing it would change a prompt.
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        Ok(Lines::new(text, LONGEST_LINE))
    }
}

/// Reads lines of bounded length.
pub(super) struct Lines<R> {
    reader: BufReader<R>,
    longest: usize,
    number: u64,
    buffer: Vec<u8>,
}

pub(super) struct Line<'a> {
    /// Counted from 1.
    pub(super) number: u64,
    /// With its line ending, if it has one.
    pub(super) bytes: &'a [u8],
}

impl Line<'_> {
    pub(super) fn is_blank(&self) -> bool {
        self.bytes.trim_ascii_start().is_empty()
    }
}

impl<R: Read> Lines<R> {
    pub(super) fn new(reader: R, longest: usize) -> Self {
        let reader = BufReader::with_capacity(64 << 10, reader);
        Self { reader, longest, number: 0, buffer: Vec::new() }
    }

    pub(super) fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        self.buffer.clear();
        self.number += 1;
        let mut bounded = self.reader.by_ref().take(self.longest as u64 + 1);
        let length = bounded.read_until(b'\n', &mut self.buffer)?;
        if length > self.longest && !self.buffer.ends_with(b"\n") {
            let problem = format!("line {}: it is over {} MiB", self.number, self.longest >> 20);
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        Ok((length > 0).then_some(Line { number: self.number, bytes: &self.buffer }))
    }

    /// The line with this number, which lies ahead.
    pub(super) fn skip_to(&mut self, number: u64) -> io::Result<Option<Line<'_>>> {
        while self.number + 1 < number {
            self.reader.skip_until(b'\n')?;
            self.number += 1;
        }
        self.next()
    }
}
