//! The output, which is also the journal that a run resumes from, and the errors file beside it.

use std::{
    ffi::OsString,
    fs::{self, File, TryLockError},
    io::{self, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};

use super::{
    input::{Input, Lines},
    plan::Plan,
    record::{self, Record, Stored},
};

/// Holds the largest answer and the longest id, even if every byte of the answer is escaped.
const LONGEST_RECORD: usize = 2 << 30;

pub(super) struct Output {
    answers: Journal,
    errors_path: PathBuf,
    /// Made at the first failure.
    errors: Option<Journal>,
    lines: Vec<u8>,
}

impl Output {
    /// Locks the output and tells `plan` what it holds. Nothing is changed unless all is in order.
    pub(super) fn open(path: &Path, input: &Input, plan: &mut Plan) -> anyhow::Result<Self> {
        let errors_path = errors_path(path);
        for path in [path, &errors_path] {
            refuse_unfit(path, input)?;
        }
        let mut answers = Journal::open(path)?;
        let sound = read_answers(&answers.file, path, input, plan)?;

        if errors_path.exists() {
            let errors = Journal::open(&errors_path)?;
            scan(&errors.file, |stored| {
                ensure!(stored.failed.is_some(), "it is an answer");
                plan.mark_failed(stored);
                Ok(())
            })
            .with_context(|| {
                format!("{} is in the way of the errors file", errors_path.display())
            })?;
            // Every request in it is about to be tried again.
            fs::remove_file(&errors_path)
                .with_context(|| format!("cannot replace {}", errors_path.display()))?;
        }
        answers.mend(sound)?;
        Ok(Self { answers, errors_path, errors: None, lines: Vec::new() })
    }

    /// Tells `plan` what the output holds, if there is one, and writes nothing.
    pub(super) fn preview(path: &Path, input: &Input, plan: &mut Plan) -> anyhow::Result<()> {
        refuse_unfit(path, input)?;
        if path.exists() {
            let file =
                File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            read_answers(&file, path, input, plan)?;
        }
        Ok(())
    }

    /// Hands the records to the operating system, so that they outlive this process.
    pub(super) fn append<'a>(
        &mut self,
        records: impl Iterator<Item = &'a Record>,
    ) -> anyhow::Result<()> {
        let (answers, failures) = (&mut self.lines, &mut Vec::new());
        answers.clear();
        for record in records {
            record.write(if record.error.is_none() { answers } else { failures })?;
        }
        self.answers.append(answers)?;
        match &mut self.errors {
            _ if failures.is_empty() => Ok(()),
            Some(errors) => errors.append(failures),
            none => none.insert(Journal::open(&self.errors_path)?).append(failures),
        }
    }

    /// Makes a function that blocks until the answers so far would outlive a power cut.
    pub(super) fn syncer(&self) -> impl Fn() -> anyhow::Result<()> + Clone + Send + use<> {
        let (file, path) = (Arc::clone(&self.answers.file), self.answers.path.clone());
        move || file.sync_data().with_context(|| cannot_write(&path))
    }

    pub(super) fn errors_file(&self) -> Option<&Path> {
        self.errors.as_ref().map(|errors| &*errors.path)
    }
}

/// `out.jsonl` has `out.errors.jsonl`.
fn errors_path(output: &Path) -> PathBuf {
    let mut extension = OsString::from("errors");
    if let Some(original) = output.extension() {
        extension.extend([".".as_ref(), original]);
    }
    output.with_extension(extension)
}

fn refuse_unfit(path: &Path, input: &Input) -> anyhow::Result<()> {
    ensure!(
        path != "-" && (path.is_file() || !path.exists()),
        "{} is not a regular file, which a run needs in order to resume",
        path.display()
    );
    ensure!(!input.is_at(path), "{} is the input; choose another --output", path.display());
    Ok(())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn read_answers(file: &File, path: &Path, input: &Input, plan: &mut Plan) -> anyhow::Result<Sound> {
    let sound = scan(file, |stored| {
        ensure!(stored.failed.is_none(), "it is from an errors file");
        plan.mark_done(stored);
        Ok(())
    })
    .with_context(|| format!("cannot add to {}; choose another --output", path.display()))?;
    plan.refuse_stale_answers(input)?;
    Ok(sound)
}

/// The part of a file that comes before a torn last line.
#[derive(Default)]
struct Sound {
    length: u64,
    lacks_newline: bool,
}

fn scan(
    file: &File,
    mut visit: impl FnMut(&Stored<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<Sound> {
    let (mut lines, mut sound) = (Lines::new(file, LONGEST_RECORD), Sound::default());
    while let Some(line) = lines.next()?.filter(|line| !record::is_torn(line.bytes)) {
        if !line.is_blank() {
            let visited = Stored::parse(line.bytes).and_then(|stored| visit(&stored));
            visited.with_context(|| format!("line {}", line.number))?;
        }
        sound.length += line.bytes.len() as u64;
        sound.lacks_newline = !line.bytes.ends_with(b"\n");
    }
    Ok(sound)
}

/// A file of whole lines that only this process appends to.
struct Journal {
    path: PathBuf,
    file: Arc<File>,
    length: u64,
}

impl Journal {
    /// The lock ends with the process, however that ends, so none is ever stale.
    fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = file.with_context(|| cannot_write(path))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another run is writing to {}", path.display()),
            locked => locked.with_context(|| format!("cannot lock {}", path.display()))?,
        }
        Ok(Self { path: path.into(), file: Arc::new(file), length: 0 })
    }

    fn mend(&mut self, sound: Sound) -> anyhow::Result<()> {
        self.length = sound.length;
        self.cut_back().with_context(|| cannot_write(&self.path))?;
        if sound.lacks_newline { self.append(b"\n") } else { Ok(()) }
    }

    fn append(&mut self, line: &[u8]) -> anyhow::Result<()> {
        if let Err(error) = self.file.write_all(line) {
            // If this fails too, the next run removes the torn line.
            let _ = self.cut_back();
            return Err(error).with_context(|| cannot_write(&self.path));
        }
        self.length += line.len() as u64;
        Ok(())
    }

    /// Drops whatever follows the last whole line, and goes on from there.
    fn cut_back(&mut self) -> io::Result<()> {
        self.file.set_len(self.length)?;
        self.file.seek(SeekFrom::Start(self.length)).map(drop)
    }
}
