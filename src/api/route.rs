//! The kinds of request, and their paths.

/// A kind of request. It decides the shape of the body, of the answer and of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`ALL` has each one's path")]
pub enum Route {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    CountTokens,
    Tokenize,
    Detokenize,
}

impl Route {
    /// With their paths.
    pub const ALL: &[(&str, Self)] = &[
        ("/v1/chat/completions", Self::Chat),
        ("/v1/completions", Self::Completions),
        ("/v1/embeddings", Self::Embeddings),
        ("/v1/responses", Self::Responses),
        ("/v1/messages", Self::Messages),
        ("/v1/messages/count_tokens", Self::CountTokens),
        ("/tokenize", Self::Tokenize),
        ("/detokenize", Self::Detokenize),
    ];

    /// The route with this path.
    pub fn from_path(path: &str) -> Option<Self> {
        Self::ALL.iter().find(|(own, _)| *own == path).map(|(_, route)| *route)
    }

    /// What a stream sends while it has nothing to say, so that its client does not give up.
    pub fn keep_alive(self) -> &'static str {
        if self == Self::Messages { "event: ping\ndata: {\"type\":\"ping\"}\n\n" } else { ": keep-alive\n\n" }
    }
}
