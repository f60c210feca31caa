//! What all language models share: embeddings, blocks, a final norm and a head.

use serde_json::{Map, Value};

use super::{
    Decoder, Fields, Parts, draft, fingerprint, forms, gguf,
    head::{Classifier, Ends, HeadConfig, Labelled},
    json::{Kind, parse},
    model_types::{ARCHITECTURES, wrong_model_type},
    quantized::take_fp8_block,
};
use crate::{
    Result, Tensors,
    nn::{
        DraftBlock,
        ends::{InputEnd, InputLayer, OutputEnd, Pooling},
    },
    weights::{Fingerprint, LoadOptions, Weights, adapter::Adapter, gguf::Metadata},
};

/// The checked config of a language model.
pub(crate) struct LanguageConfig {
    model_type: &'static str,
    decoder: Decoder,
    head: HeadConfig,
    pad_token_id: Option<u32>,
    bos_token_id: Option<u32>,
    eos_token_ids: Vec<u32>,
    fingerprint: Fingerprint,
    is_gguf: bool,
    /// The rows and columns that share a scale, if the matrices are FP8.
    fp8_block: Option<[usize; 2]>,
}

pub(crate) struct LanguageParts {
    pub parts: Parts,
    pub draft_block: Option<DraftBlock>,
    pub classifier: Option<Classifier>,
    pub bos_token_id: Option<u32>,
    pub eos_token_ids: Vec<u32>,
}

impl LanguageConfig {
    pub fn has_known_type(text: &str) -> Result<bool> {
        let Kind { model_type, .. } = parse(text)?;
        Ok(ARCHITECTURES.iter().any(|&(known, _)| known == model_type))
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let Kind { model_type, .. } = parse(text)?;
        Self::from_fields(&model_type, parse(text)?)
    }

    pub fn from_gguf(metadata: &Metadata, tensors: &Tensors) -> Result<Self> {
        let (model_type, fields) = gguf::config(metadata, tensors)?;
        Ok(Self { is_gguf: true, ..Self::from_fields(model_type, fields)? })
    }

    fn from_fields(model_type: &str, mut fields: Map<String, Value>) -> Result<Self> {
        let architecture = ARCHITECTURES.iter().find(|&&(known, _)| known == model_type);
        let &(model_type, read) = architecture.ok_or_else(|| wrong_model_type(model_type))?;
        let fp8_block = take_fp8_block(&mut fields)?;
        let head = HeadConfig::read(&fields);
        let mut fields = Fields::new(fields);
        let decoder = read(&mut fields)?;
        let [bos, eos] = decoder.default_token_ids;
        let bos_token_id = fields.token_ids("bos_token_id", bos, decoder.vocab_size)?.first().copied();
        let eos_token_ids = fields.token_ids("eos_token_id", eos, decoder.vocab_size)?;
        let pad_token_id = fields.peek("pad_token_id").and_then(|id| id.as_u64()?.try_into().ok());
        let fingerprint = fingerprint::of_language_model(model_type, &fields.finish(model_type)?);
        Ok(Self {
            model_type,
            decoder,
            head,
            pad_token_id,
            bos_token_id,
            eos_token_ids,
            fingerprint,
            is_gguf: false,
            fp8_block,
        })
    }

    /// Turns a folder's tensors into those that the model runs with.
    pub fn prepare(&mut self, tensors: &mut Tensors, adapter: Option<Adapter>) -> Result<()> {
        self.fp8_block.iter().try_for_each(|&block| tensors.apply_fp8_scales(block))?;
        let (Some(adapter), Decoder { tied, embeddings, .. }) = (adapter, &mut self.decoder) else { return Ok(()) };
        self.head.adapt(adapter.config.task.as_deref());
        let unties = *tied && (adapter.changes(embeddings) || adapter.changes("lm_head"));
        *tied &= !unties;
        adapter.apply(tensors, unties.then_some(embeddings))
    }

    pub fn build(self, tensors: &Tensors, options: &LoadOptions) -> Result<LanguageParts> {
        let Self {
            model_type, mut decoder, head, pad_token_id, bos_token_id, eos_token_ids, fingerprint, is_gguf, ..
        } = self;
        tensors.naming_file(|| {
            let names = is_gguf.then_some(gguf::tensor_name as fn(&str) -> String);
            let mut weights = Weights::new(tensors, options, fingerprint)?.with_gguf_names(names);
            weights.skip(Some(forms::DRAFT), |name| forms::is_draft(name, decoder.n_layers));
            forms::tidy(&mut weights);
            decoder.blocks.prepare(&mut weights)?;
            weights.check_room()?;

            // A backbone may have been saved by itself, or beside a vision model.
            let root = weights.root_of(decoder.embeddings).or_else(|| weights.root_of(decoder.blocks.final_norm()));
            let root = root.as_deref().unwrap_or("model.");
            let Ends { embeddings, head, classifier } = head.build(&decoder, &mut weights, root)?;
            let adjustments = decoder.blocks.adjustments(&mut weights, root)?;
            let block = |index| decoder.blocks.block(&mut weights, &format!("{root}layers.{index}"), index);
            let blocks = (0..decoder.n_layers).map(block).collect::<Result<_>>()?;
            let has_norm = adjustments.streams.as_ref().is_none_or(|streams| streams.read.is_none());
            let final_norm = format!("{root}{}", decoder.blocks.final_norm());
            let norm = has_norm.then(|| decoder.blocks.norm(&mut weights, &final_norm)).transpose()?;

            let input = InputEnd {
                d_model: decoder.d_model,
                layer: Some(InputLayer::Embedding(embeddings)),
                scale: adjustments.embedding_scale,
                norm: adjustments.embedding_norm,
                positions: None,
            };
            let is_pooled = classifier.as_ref().is_some_and(|classifier| classifier.labelled == Labelled::Sequences);
            let output = OutputEnd {
                streams: adjustments.streams,
                norm,
                scale: if head.is_some() && classifier.is_none() { adjustments.logit_scale } else { 1.0 },
                pooling: Some(Pooling::Last),
                is_pooled,
                unpooled_token: pad_token_id.filter(|_| is_pooled),
                head,
            };
            let (context_length, mut summary) = (decoder.context_length, weights.finish()?);
            let may_draft = output.head.is_some() && classifier.is_none() && summary.skipped.contains_key(forms::DRAFT);
            let draft_block = may_draft.then(|| draft::load(&decoder, tensors, options, names, &mut summary)).flatten();
            let parts = Parts { model_type, input, blocks, output, context_length, summary };
            Ok(LanguageParts { parts, draft_block, classifier, bos_token_id, eos_token_ids })
        })
    }
}
