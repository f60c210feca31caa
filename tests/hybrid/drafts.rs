//! Going back in every kind of state, and Qwen's draft block.

use std::sync::{Arc, Mutex};

use linattn::{
    Batch, LanguageModel, Loader, Output, Quantization,
    text::{Batcher, BlockDrafter, Draft, Drafter, Drafting, Sampling},
};
use safetensors::Dtype;
use serde_json::json;
use tempfile::tempdir;

use crate::{
    checkpoint::*,
    common::{
        drafts::{assert_drafts_change_no_bit, run_all, with_words},
        engine,
        files::write_model,
    },
    convert::convert,
};

const QWENS: [&str; 3] = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"];

/// The block's own modules in a folder, and in a GGUF file.
const ENDS: [(&str, &str); 4] = [
    ("fc", "eh_proj"),
    ("pre_fc_norm_embedding", "enorm"),
    ("pre_fc_norm_hidden", "hnorm"),
    ("norm", "shared_head_norm"),
];

fn with_block(model_type: &str) -> Checkpoint {
    let mut new = Checkpoint::new(model_type).with(json!({"eos_token_id": null}));
    for tensor in new.tensors.clone() {
        tensor.name.strip_prefix("model.layers.1").inspect(|end| new.add(&format!("mtp.layers.0{end}"), &tensor.shape));
    }
    new.add("mtp.fc.weight", &[WIDTH, 2 * WIDTH]);
    ENDS[1..].iter().for_each(|(name, _)| new.add(&format!("mtp.{name}.weight"), &[WIDTH]));
    new
}

fn renamed(mut checkpoint: Checkpoint, old: &str, new: &str) -> Checkpoint {
    checkpoint.tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace(old, new));
    checkpoint
}

/// Each text for which the block was asked, and its drafts.
type Asked = Vec<[Vec<u32>; 2]>;

struct Recorder(Arc<Mutex<Asked>>);

impl Drafter for Recorder {
    fn draft(&mut self, texts: &mut [Drafting<'_>]) {
        BlockDrafter.draft(texts);
        self.0.lock().unwrap().extend(texts.iter().map(|text| [text.ids.into(), text.drafts.clone()]));
    }
}

/// Two prompts run together, and then the first again from the cache.
fn drafts_of(model: LanguageModel) -> Asked {
    let (model, asked) = (with_words(model).with_draft(Draft::UpTo(3)), Arc::default());
    let mut batcher = Batcher::new(&model, &engine()).with_cache(1 << 24).with_drafter(Recorder(Arc::clone(&asked)));
    let mut cached = 0;
    for prompts in [&[ids(1, 18), ids(2, 1)][..], &[ids(1, 18)]] {
        for prompt in prompts {
            batcher.submit(&prompt.clone().into(), &Sampling::new().with_seed(1).with_max_tokens(5)).unwrap();
        }
        cached = run_all(&mut batcher).0[0].cached_tokens;
    }
    assert_eq!(cached, 16);
    asked.lock().unwrap().clone()
}

/// The block's drafts by its definition. Its layer runs as a model of its own, whose embeddings are its inputs.
fn expected_drafts(checkpoint: &Checkpoint, model: &LanguageModel, ids: &[u32], count: usize) -> Vec<u32> {
    let weight =
        |module: &str| &checkpoint.tensors.iter().find(|it| it.name == format!("{module}.weight")).unwrap().values;
    let norm = |module: &str, x: &[f32]| {
        let rms = (x.iter().map(|x| x * x).sum::<f32>() / WIDTH as f32 + 1e-6).sqrt();
        Vec::from_iter(x.iter().zip(weight(module)).map(|(x, gain)| x / rms * (1.0 + gain)))
    };
    let times = |module: &str, x: &[f32]| -> Vec<f32> {
        weight(module).chunks(x.len()).map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum()).collect()
    };
    let input = |hidden: &[f32], next: u32| {
        let embedding = &weight("model.embed_tokens")[next as usize * WIDTH..][..WIDTH];
        times(
            "mtp.fc",
            &[norm("mtp.pre_fc_norm_embedding", embedding), norm("mtp.pre_fc_norm_hidden", hidden)].concat(),
        )
    };
    let hidden =
        |model: &LanguageModel, ids: &[u32]| model.forward(&engine(), Batch::new(ids, 1, ids.len()), Output::Hidden);

    let mut layer = checkpoint.clone().with(json!({"num_hidden_layers": 1, "full_attention_interval": 1}));
    layer.tensors.retain(|it| ["mtp.layers", "mtp.norm", "lm_head"].iter().any(|start| it.name.starts_with(start)));
    layer.add("model.embed_tokens.weight", &[VOCAB, WIDTH]);
    let (mut layer, folder) = (renamed(layer, "mtp.", "model."), tempdir().unwrap());
    let rows = hidden(model, ids).unwrap();
    let mut inputs: Vec<f32> = rows.chunks(WIDTH).zip(&ids[1..]).flat_map(|(row, &next)| input(row, next)).collect();
    let draft = |_| {
        layer.tensors.last_mut().unwrap().values[..inputs.len()].copy_from_slice(&inputs);
        write_model(folder.path(), &layer.config.to_string(), &layer.tensors, Dtype::F32);
        let places = Vec::from_iter(0..(inputs.len() / WIDTH) as u32);
        let last = hidden(&LanguageModel::load(&folder).unwrap(), &places).unwrap().split_off(inputs.len() - WIDTH);
        let id = (0..).zip(times("lm_head", &last)).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0;
        inputs.extend(input(&last, id));
        id
    };
    (0..count).map(draft).collect()
}

#[test]
fn drafts_change_no_bit_in_any_architecture() {
    all_models().for_each(assert_drafts_change_no_bit);
    for to in [Quantization::Q8_0, Quantization::Q4_0] {
        assert_drafts_change_no_bit(with_block("qwen3_5_moe_text").load_with(Loader::new().quantize(to)).unwrap());
    }
}

#[test]
fn the_block_drafts_as_it_is_defined_from_folders_and_gguf_files() {
    for model_type in QWENS {
        let (checkpoint, folder) = (with_block(model_type), tempdir().unwrap());
        let (model, path) = (checkpoint.load().unwrap(), folder.path().join("model.gguf"));
        let asked = drafts_of(model.clone());
        assert!(asked.len() >= 6);
        for [ids, drafts] in &asked {
            assert_eq!(*drafts, expected_drafts(&checkpoint, &model, ids, drafts.len()), "{model_type}, after {ids:?}");
        }

        let rename =
            |it, (old, new): &(_, _)| renamed(it, &format!("mtp.{old}."), &format!("model.layers.2.nextn.{new}."));
        let mut file = convert(&ENDS.iter().fold(renamed(checkpoint, "mtp.layers.0", "model.layers.2"), rename));
        let architecture = model_type.replace("_text", "").replace('_', "");
        file.set(&format!("{architecture}.block_count"), 3u32);
        file.set(&format!("{architecture}.nextn_predict_layers"), 1u32).write(&path);
        assert_eq!(drafts_of(LanguageModel::load(&path).unwrap()), asked, "{model_type}");
    }
}

#[test]
fn a_block_changes_no_fingerprint_and_a_part_of_one_is_left_out() {
    let (whole, mut part, mut none) = (with_block(QWENS[0]), with_block(QWENS[0]), with_block(QWENS[0]));
    part.tensors.retain(|tensor| tensor.name != "mtp.layers.0.mlp.up_proj.weight");
    none.tensors.retain(|tensor| !tensor.name.starts_with("mtp."));
    let models = [whole, part, none].map(|checkpoint| checkpoint.load().unwrap());
    assert_eq!(models.each_ref().map(LanguageModel::has_draft_block), [true, false, false]);
    assert!(models.iter().all(|model| model.fingerprint() == models[2].fingerprint()));

    // A state file has nothing of the block, which joins a loaded stream where that is.
    let [with, _, without] = models.map(|model| with_words(model).with_draft(Draft::UpTo(2)));
    let [saved, plain] = [&with, &without].map(|text| {
        let mut state = text.model().new_state().unwrap();
        ["w1", "w2", "w3"].iter().for_each(|word| text.read(&engine(), word, &mut state).unwrap());
        text.model().states_to_bytes(&[state]).unwrap()
    });
    assert_eq!(saved, plain);
    let [drafted, plain] = [with, without.with_draft(Draft::Off)].map(|text| {
        let (state, sampling) =
            (text.model().states_from_bytes(&saved).unwrap().remove(0), Sampling::new().with_seed(1));
        String::from_iter(
            text.generate_from(&engine(), state, &sampling.with_max_tokens(20)).unwrap().map(Result::unwrap),
        )
    });
    assert_eq!(drafted, plain);
}

#[test]
fn drafts_stop_at_the_end_of_the_context() {
    let model = with_words(with_block(QWENS[0]).with(json!({"max_position_embeddings": 12})).load().unwrap());
    let [drafted, plain] = [Draft::UpTo(5), Draft::Off].map(|draft| {
        model
            .clone()
            .with_draft(draft)
            .generate_many(&engine(), &[ids(1, 4).into()], &Sampling::new().with_seed(1))
            .unwrap()
    });
    assert_eq!((drafted[0].ids.len(), &drafted), (9, &plain));
}
