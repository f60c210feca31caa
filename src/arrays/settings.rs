use std::path::PathBuf;

/// The files of a run. `docs/cli.md` says what each holds.
pub(crate) struct Settings {
    /// Without one, a batch is made up, and its first sequence is verified.
    pub input: Option<PathBuf>,
    pub output: Option<PathBuf>,
    pub lengths: Option<PathBuf>,
    pub state_in: Option<PathBuf>,
    pub state_out: Option<PathBuf>,
    pub stream_ids: Option<PathBuf>,
    /// Whether saved streams that no id names are left out of `state_out`.
    pub drop_absent: bool,
    /// Whether every sequence is compared with the `f64` reference.
    pub verify: bool,
    /// Further files that no output may replace, such as the model's.
    pub protected: Vec<PathBuf>,
}
