//! JSON as text, so that numbers, escapes and the order of keys stay as they were written.

/// Appends valid JSON without the white space between its tokens.
pub(super) fn append_compact(json: &[u8], out: &mut Vec<u8>) {
    let (mut kept_from, mut at) = (0, 0);
    while let Some(&byte) = json.get(at) {
        at += 1;
        if byte == b'"' {
            at = end_of_string(json, at);
        } else if byte.is_ascii_whitespace() {
            out.extend_from_slice(&json[kept_from..at - 1]);
            kept_from = at;
        }
    }
    out.extend_from_slice(&json[kept_from..]);
}

/// The place after the quote that closes the string whose content starts at `at`.
fn end_of_string(json: &[u8], mut at: usize) -> usize {
    // Most strings are keys, and end too soon for a vectorised search to pay.
    at += json[at..].iter().take(16).take_while(|byte| !matches!(byte, b'"' | b'\\')).count();
    if json.get(at) == Some(&b'"') {
        return at + 1;
    }
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if json[at + found] == b'"' {
            return at + found + 1;
        }
        at += found + 2;
    }
    json.len()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    fn random(rng: &mut fastrand::Rng, depth: u8) -> Value {
        let text: String =
            (0..rng.usize(..6)).filter_map(|_| rng.choice([' ', '"', '\\', '\n', 'é'])).collect();
        match rng.u8(..depth.min(3) + 1) {
            0 => json!(text),
            1 => json!(rng.i32(..)),
            2 => json!([random(rng, depth - 1), random(rng, depth - 1)]),
            _ => json!({ text: random(rng, depth - 1) }),
        }
    }

    #[test]
    fn compacting_agrees_with_serde() {
        for seed in 0..2_000 {
            let value = random(&mut fastrand::Rng::with_seed(seed), 6);
            let mut compact = Vec::new();
            super::append_compact(format!(" {value:#}\r\n").as_bytes(), &mut compact);
            assert_eq!(String::from_utf8(compact).unwrap(), value.to_string(), "seed {seed}");
        }
    }
}
