//! The `linattn` program, as a user runs it.

#[path = "../language/checkpoint.rs"]
mod checkpoint;
#[cfg(feature = "text")]
mod classifiers;
#[path = "../common/mod.rs"]
mod common;
mod faults;
#[cfg(all(feature = "hub", feature = "text"))]
mod hub;
#[cfg(feature = "text")]
mod jobs;
mod language;
#[cfg(all(target_os = "linux", feature = "text"))]
mod memory;
#[cfg(target_os = "linux")]
mod redirects;
mod results;
mod speed;
mod tasks;
#[cfg(feature = "text")]
mod text;

use std::{env, fs, path::PathBuf, process::Command};

use common::files::{LAYER_CONFIG, encode, layer, write_model};
use linattn::{Batch, Model};
use safetensors::Dtype;
use tempfile::TempDir;

const WIDTH: usize = 8;
#[cfg(feature = "text")]
const BUILT_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/models/kjv-bytes");

/// A working folder that is also a model folder.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        write_model(folder.path(), LAYER_CONFIG, &layer(WIDTH), Dtype::F32);
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `launcher` comes before the program, as does the emulator in `LINATTN_TEST_RUNNER`.
    fn command(&self, launcher: &[&str], arguments: &str) -> Command {
        let runner = env::var("LINATTN_TEST_RUNNER").unwrap_or_default();
        let mut words =
            launcher.iter().copied().chain(runner.split_whitespace()).chain([env!("CARGO_BIN_EXE_linattn")]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).args(arguments.split_whitespace()).current_dir(&self.0).env("HF_HUB_OFFLINE", "1");
        command
    }

    #[track_caller]
    fn succeeds(&self, arguments: &str) -> String {
        let output = self.command(&[], arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, arguments: &str, code: i32, words: &[&str]) {
        assert_exit(self.command(&[], arguments), code, words);
    }

    fn write_npy(&self, name: &str, dtype: &str, fortran_order: bool, shape: &[usize], data: &[u8]) {
        let shape: String = shape.iter().map(|size| format!("{size}, ")).collect();
        let order = if fortran_order { "True" } else { "False" };
        let header = format!("{{'descr': {dtype}, 'fortran_order': {order}, 'shape': ({shape}), }}\n");
        let preamble = [&b"\x93NUMPY\x01\0"[..], &(header.len() as u16).to_le_bytes()].concat();
        fs::write(self.path(name), [&preamble, header.as_bytes(), data].concat()).unwrap();
    }

    fn save(&self, name: &str, shape: &[usize], values: &[f32]) {
        self.write_npy(name, "'<f4'", false, shape, bytemuck::cast_slice(values));
    }

    fn save_lengths(&self, lengths: &[f32]) {
        self.write_npy("l.npy", "'<i8'", false, &[lengths.len()], &encode(lengths, Dtype::I64));
    }

    #[track_caller]
    fn load(&self, name: &str, shape: &[usize]) -> Vec<f32> {
        let bytes = fs::read(self.path(name)).unwrap();
        let file = npyz::NpyFile::new(&bytes[..]).unwrap();
        assert!(file.shape().iter().map(|&size| size as usize).eq(shape.iter().copied()), "{:?}", file.shape());
        let data = file.into_inner();
        assert_eq!(data.len(), 4 * shape.iter().product::<usize>());
        data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    }

    fn forward(&self, batch: Batch<'_>) -> Vec<f32> {
        Model::load(&self.0).unwrap().forward(&common::engine(), batch).unwrap()
    }
}

#[test]
fn completions_know_the_commands_and_their_options() {
    let script = Folder::new().succeeds("completions bash");
    assert!(script.contains("info") && script.contains("--stream-ids"));
}

#[track_caller]
fn assert_exit(mut command: Command, code: i32, words: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(code), 0), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
