//! The methods that save and load states, which are the same on both kinds of model.

use std::{borrow::Borrow, path::Path};

use super::state_file::{StateReader, save, to_bytes};
use crate::{LanguageModel, Model, Result, State, weights::SafetensorsFile};

macro_rules! state_methods {
    ($($model:ty),*) => {$(
        impl $model {
            /// Saves one stream. An existing file is replaced atomically, or left as it was.
            pub fn save_state(&self, state: &State, path: impl AsRef<Path>) -> Result<()> {
                self.save_states(&[state], path)
            }

            /// Saves many streams in one file, with their [ids](State::id), as [`save_state`](Self::save_state) does.
            pub fn save_states(&self, states: &[impl Borrow<State>], path: impl AsRef<Path>) -> Result<()> {
                save(&self.network, states, path.as_ref())
            }

            /// Loads a file of one stream. It must come from a model with the same config and weights.
            pub fn load_state(&self, path: impl AsRef<Path>) -> Result<State> {
                StateReader::open(&self.network, path.as_ref())?.expect_streams(1)?.read(0)
            }

            /// Loads every stream of a file, as [`load_state`](Self::load_state) does.
            pub fn load_states(&self, path: impl AsRef<Path>) -> Result<Vec<State>> {
                StateReader::open(&self.network, path.as_ref())?.read_all()
            }

            /// The bytes of the file that [`save_states`](Self::save_states) would write.
            pub fn states_to_bytes(&self, states: &[impl Borrow<State>]) -> Result<Vec<u8>> {
                to_bytes(&self.network, states)
            }

            /// [`load_states`](Self::load_states) from the bytes of a file.
            pub fn states_from_bytes(&self, bytes: &[u8]) -> Result<Vec<State>> {
                StateReader::new(&self.network, SafetensorsFile::from_bytes(bytes)?)?.read_all()
            }
        }
    )*};
}
state_methods!(Model, LanguageModel);
