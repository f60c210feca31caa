//! Notices a text on standard input that the program is about to leave unread.

use std::path::PathBuf;

/// Unless standard input is one of `read`. It does not wait for a pipe that stays silent, as one that a script
/// inherits does. A file of which some has been read belongs to a loop in the shell.
#[cfg(unix)]
pub(crate) fn has_unread_text<'a>(mut read: impl Iterator<Item = &'a PathBuf>) -> bool {
    use std::{
        fs::File,
        io::{self, Read, Seek},
        os::{fd::AsFd, unix::fs::FileTypeExt},
    };

    use nix::poll::{PollFd, PollFlags, poll};

    use super::FileId;

    const PATIENCE_MS: u8 = 100;
    let mut look = || -> io::Result<bool> {
        let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let about = stdin.metadata()?;
        Ok(match about.file_type() {
            _ if read.any(|path| FileId::at(path) == FileId::new(&about)) => false,
            kind if kind.is_file() => about.len() > 0 && stdin.stream_position()? == 0,
            kind if kind.is_fifo() || kind.is_socket() => {
                poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::POLLIN)], PATIENCE_MS)? > 0
                    && stdin.read(&mut [0])? > 0
            }
            _ => false,
        })
    };
    look().unwrap_or(false)
}

/// Only Unix can look without waiting.
#[cfg(not(unix))]
pub(crate) fn has_unread_text<'a>(_: impl Iterator<Item = &'a PathBuf>) -> bool {
    false
}
