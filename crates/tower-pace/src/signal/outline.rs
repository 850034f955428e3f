//! Follows the outermost object of a JSON text as it passes, without keeping or checking it.

use memchr::{memchr2, memchr3};

/// Where a JSON text stands. Only braces count, so an array of objects reads as one after another.
#[derive(Debug, Default)]
pub(crate) struct Outline {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Outline {
    /// Reads up to the next `{`, `,` or `}` of an outermost object, and gives its index.
    ///
    /// The caller goes on from the byte after it. `None` means that all of `bytes` was read.
    pub(crate) fn next_boundary(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        loop {
            let rest = bytes.get(at..).filter(|rest| !rest.is_empty())?;
            if self.escaped {
                self.escaped = false;
                at += 1;
                continue;
            }
            at += match (self.in_string, self.depth) {
                (true, _) => memchr2(b'"', b'\\', rest),
                (false, 1) => rest.iter().position(|byte| b"\"{},".contains(byte)),
                (false, _) => memchr3(b'"', b'{', b'}', rest),
            }?;
            let outer_depth = self.depth;
            match bytes[at] {
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.escaped = true,
                b'{' => self.depth += 1,
                b'}' => self.depth = self.depth.saturating_sub(1),
                _ => return Some(at),
            }
            if outer_depth + self.depth == 1 {
                return Some(at);
            }
            at += 1;
        }
    }
}
