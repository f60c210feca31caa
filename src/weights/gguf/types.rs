//! ggml's numbers for the types of tensors.

use linattn_kernels::Storage;

use crate::{Error, Result};

pub(super) fn storage(tensor: &str, ggml_type: u32) -> Result<Storage> {
    Ok(match ggml_type {
        0 => Storage::F32,
        1 => Storage::F16,
        2 => Storage::Q4_0,
        3 => Storage::Q4_1,
        6 => Storage::Q5_0,
        7 => Storage::Q5_1,
        8 => Storage::Q8_0,
        10 => Storage::Q2K,
        11 => Storage::Q3K,
        12 => Storage::Q4K,
        13 => Storage::Q5K,
        14 => Storage::Q6K,
        16 => Storage::Iq2Xxs,
        17 => Storage::Iq2Xs,
        18 => Storage::Iq3Xxs,
        19 => Storage::Iq1S,
        20 => Storage::Iq4Nl,
        21 => Storage::Iq3S,
        22 => Storage::Iq2S,
        23 => Storage::Iq4Xs,
        29 => Storage::Iq1M,
        30 => Storage::Bf16,
        34 => Storage::Tq1_0,
        35 => Storage::Tq2_0,
        39 => Storage::Mxfp4,
        40 => Storage::Nvfp4,
        41 => Storage::Q1_0,
        42 => Storage::Q2_0,
        other => {
            let found = unsupported_name(other).map_or_else(|| format!("ggml type {other}"), String::from);
            let supported = Storage::ALL.iter().copied().map(name).collect::<Vec<_>>().join(", ");
            return Err(Error::format(format!(
                "tensor {tensor:?} is stored as {found}, which is not supported; these types are: {supported}"
            )));
        }
    })
}

/// As the names of files spell it.
pub(super) fn name(storage: Storage) -> String {
    storage.name().to_uppercase()
}

fn unsupported_name(ggml_type: u32) -> Option<&'static str> {
    Some(match ggml_type {
        4 => "Q4_2",
        5 => "Q4_3",
        9 => "Q8_1",
        15 => "Q8_K",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        31 => "Q4_0_4_4",
        32 => "Q4_0_4_8",
        33 => "Q4_0_8_8",
        36 => "IQ4_NL_4_4",
        37 => "IQ4_NL_4_8",
        38 => "IQ4_NL_8_8",
        43 => "F8_E4M3",
        _ => return None,
    })
}
