//! Text in and out of language models.
