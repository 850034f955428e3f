//! The totals as an SVG: a row for each client, and a panel of bars for each measure.

use std::fmt::{self, Write};

use crate::{Score, clients::Contender};

const WIDTH: usize = 880;
const FIRST_PANEL: usize = 235;
const PANEL: usize = 215;
const LONGEST_BAR: f64 = 140.0;
const FIRST_ROW: usize = 112;
const ROW: usize = 42;

/// The chart has a ground of its own, so it can be read whatever the page's colour.
const STYLE: &str = "
text { font: 14px -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 17px } .title, .strong { font-weight: 600 }
.note { font-size: 12px; fill: #59636e }
.ground { fill: #ffffff; stroke: #d1d9e0 } .band { fill: #e6f1fe }
.peer { fill: #8c959f } .ours { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .ground { fill: #0d1117; stroke: #3d444d } .band { fill: #12233d }
  .peer { fill: #6e7681 } .ours { fill: #4493f8 }
}
";

struct Panel {
    title: &'static str,
    note: &'static str,
    value: fn(&Score) -> f64,
    label: fn(&Score) -> String,
}

const PANELS: [Panel; 3] = [
    Panel {
        title: "Lost",
        note: "requests never answered",
        value: |score| score.lost as f64,
        label: |score| score.lost.to_string(),
    },
    Panel {
        title: "Refused",
        note: "attempts per 100 requests",
        value: |score| score.refused,
        label: |score| format!("{:.1}", score.refused),
    },
    Panel {
        title: "Time",
        note: "over that of a perfect client",
        value: |score| score.time,
        label: |score| format!("{:.2}×{}", score.time, if score.lost > 0 { " *" } else { "" }),
    },
];

/// The first row is ours.
pub(crate) fn draw(title: &str, rows: &[(&Contender, Score)]) -> Result<String, fmt::Error> {
    let height = FIRST_ROW + rows.len() * ROW + 14;
    let mut svg = String::new();
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img">
<title>{title}</title>
<style>{STYLE}</style>
<rect class="ground" x="0.5" y="0.5" width="{}" height="{}" rx="8"/>
<rect class="band" x="10" y="{}" width="{}" height="{ROW}" rx="5"/>"#,
        WIDTH - 1,
        height - 1,
        FIRST_ROW - ROW / 2,
        WIDTH - 20,
    )?;
    let mut texts = vec![(20, 32, "title", title.to_owned())];
    for (row, (client, _)) in rows.iter().enumerate() {
        let y = FIRST_ROW + row * ROW;
        texts.push((20, y - 2, "strong", client.name.into()));
        texts.push((20, y + 13, "note", client.setup.into()));
    }
    for (column, panel) in PANELS.iter().enumerate() {
        let x = FIRST_PANEL + column * PANEL;
        texts.extend([(x, 65, "strong", panel.title.into()), (x, 81, "note", panel.note.into())]);
        let most = rows.iter().map(|(_, score)| (panel.value)(score)).fold(1.0, f64::max);
        for (row, (_, score)) in rows.iter().enumerate() {
            let (y, length) = (FIRST_ROW + row * ROW, (panel.value)(score) / most * LONGEST_BAR);
            let (bar, label) = if row == 0 { ("ours", "strong") } else { ("peer", "") };
            let top = y - 8;
            writeln!(
                svg,
                r#"<rect class="{bar}" x="{x}" y="{top}" width="{length:.1}" height="16"/>"#
            )?;
            let gap = if length > 0.0 { 6 } else { 0 };
            texts.push((x + length as usize + gap, y + 5, label, (panel.label)(score)));
        }
    }
    let footnote = "Less is better. * With part of the job left undone.";
    texts.push((20, height - 14, "note", footnote.into()));
    for (x, y, class, text) in texts {
        writeln!(svg, r#"<text class="{class}" x="{x}" y="{y}">{text}</text>"#)?;
    }
    Ok(svg + "</svg>\n")
}
