//! Runs the classifier that `train_classifier.py` exports, on its test set.
//!
//! ```text
//! python examples/train_classifier.py vowels
//! cargo run --release --example classify -- vowels
//! ```

use std::{env, error::Error, path::PathBuf};

use linattn::{Batch, Engine, Model, Tensors};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("usage: classify FOLDER")?);
    let (engine, model) = (Engine::new()?, Model::load(folder.join("model"))?);

    let test = Tensors::open(folder.join("test.safetensors"))?;
    let Some(&[recordings, frames, channels]) = test.shape("x") else {
        return Err("the test set has no x of shape [recordings, frames, channels]".into());
    };
    let counts = |name| test.read(name, &[recordings]).map(|all| all.iter().map(|&n| n as usize).collect::<Vec<_>>());
    let (x, lengths, labels) =
        (test.read("x", &[recordings, frames, channels])?, counts("lengths")?, counts("labels")?);

    // The model pools, so there is one row of logits for each recording.
    let logits = model.forward(&engine, Batch::padded(&x, &lengths, frames))?;
    let best = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]));
    let rows = logits.chunks(model.config().output_width());
    let right = rows.zip(labels).filter(|&(row, label)| best(row) == Some(label)).count();
    println!("Rust: {right} of {recordings} right");
    Ok(())
}
