//! Runs a model on `.npy` files of any size, as `linattn run` does.

mod encoding;
mod input;
mod npy;
mod settings;
mod streams;
mod verify;
mod windows;

pub(crate) use settings::Settings;
pub(crate) use windows::run;
