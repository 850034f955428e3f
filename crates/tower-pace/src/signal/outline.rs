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
                (true, _) => find(rest, b"\"\\", |far| memchr2(b'"', b'\\', far)),
                (false, 1) => {
                    rest.iter().position(|byte| matches!(byte, b'"' | b'{' | b'}' | b','))
                }
                (false, _) => find(rest, b"\"{}", |far| memchr3(b'"', b'{', b'}', far)),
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

/// Finds one of `wanted`. It is usually too near for `search`, which is vectorised, to pay.
#[inline]
fn find<const N: usize>(
    bytes: &[u8],
    wanted: &[u8; N],
    search: impl Fn(&[u8]) -> Option<usize>,
) -> Option<usize> {
    let (near, far) = bytes.split_at(bytes.len().min(16));
    let is_wanted = |byte| wanted.iter().any(|one| one == byte);
    near.iter().position(is_wanted).or_else(|| Some(near.len() + search(far)?))
}
