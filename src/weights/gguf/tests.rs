use std::fs;

use linattn_kernels::{Random, Storage};

use self::writer::GgufWriter;
use super::*;

#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../../tests/common/gguf.rs"]
mod writer;

/// Values of every type, and a tensor of every storage, each filled with a byte of its own.
fn sample() -> GgufWriter {
    let mut file = GgufWriter::new();
    file.set("u8", 200u8).set("i8", -2i8).set("u16", 60_000u16).set("i16", 300i16).set("u32", u32::MAX);
    file.set("i32", -7i32).set("u64", 1u64 << 40).set("i64", 5i64).set("f32", 0.5f32).set("f64", 1e-300f64);
    file.set("bool", true).set("string", "naïve").set("strings", vec!["a", "", "żb"]);
    file.set("sizes", vec![11i32, 0, 70_000]).set("flags", vec![true, false]).set("signed", vec![1i16, -1]);
    file.set("scores", vec![-1.5f32, 2.0]).set("empty", Vec::<u64>::new());
    for (index, &storage) in Storage::ALL.iter().enumerate() {
        let row = storage.block_len();
        file.tensor(storage.name(), &[3, 1, row], storage, vec![index as u8 + 1; 3 * storage.row_bytes(row)]);
    }
    file
}

fn parse(bytes: &[u8]) -> Result<Header> {
    Header::read(bytes, bytes.len() as u64)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("succeeded, but should fail with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

#[track_caller]
fn assert_holds(gguf: &Gguf, written: &GgufWriter) {
    assert_eq!(gguf.metadata.require::<String>("string").unwrap(), "naïve");
    assert_eq!(gguf.tensors.len(), written.tensors.len());
    for (tensor, written) in gguf.tensors.iter().zip(&written.tensors) {
        assert_eq!((&tensor.name, &tensor.shape), (&written.name, &written.shape));
        assert_eq!(tensor.storage.name(), written.name);
        let bytes = fs::read(&gguf.files[tensor.file].0).unwrap();
        assert_eq!(bytes[tensor.offset as usize..][..written.bytes.len()], written.bytes);
    }
}

/// The bytes of `file`, with `new` written `skip` bytes after the name `name`.
fn patched(file: &GgufWriter, name: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let (mut bytes, name) = (file.to_bytes(), [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat());
    let at = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len() + skip;
    bytes[at..at + new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn values_of_every_type_are_read() {
    let metadata = parse(&sample().to_bytes()).unwrap().metadata;
    for (key, value) in [("u8", 200), ("u16", 60_000), ("i16", 300), ("u64", 1 << 40), ("i64", 5)] {
        assert_eq!(metadata.require::<usize>(key).unwrap(), value);
    }
    for (key, value) in [("i8", -2.0), ("i32", -7.0), ("f32", 0.5), ("f64", 1e-300)] {
        assert_eq!(metadata.require::<f64>(key).unwrap(), value);
    }
    assert_eq!(metadata.require::<u32>("u32").unwrap(), u32::MAX);
    assert!(metadata.require::<bool>("bool").unwrap());
    assert_eq!(metadata.require::<Vec<usize>>("sizes").unwrap(), [11, 0, 70_000]);
    assert_eq!(metadata.require::<Vec<usize>>("flags").unwrap(), [1, 0]);
    assert_eq!(metadata.require::<Vec<f64>>("scores").unwrap(), [-1.5, 2.0]);
    assert!(metadata.require::<&Strings>("strings").unwrap().iter().eq(["a", "", "żb"].map(str::as_bytes)));
    let lens = ["strings", "sizes", "empty", "string", "absent"].map(|key| metadata.array_len(key));
    assert_eq!(lens, [Some(3), Some(3), Some(0), None, None]);
    assert_eq!(metadata.keys().take(2).collect::<Vec<_>>(), ["bool", "empty"]);
    assert_eq!(metadata.get::<usize>("absent").unwrap(), None);
}

#[test]
fn a_value_of_the_wrong_type_names_its_key() {
    let metadata = parse(&sample().to_bytes()).unwrap().metadata;
    assert_fails(metadata.get::<usize>("i32"), &["\"i32\"", "0 or more", "-7"]);
    assert_fails(metadata.get::<u32>("u64"), &["\"u64\"", "1099511627776"]);
    assert_fails(metadata.get::<usize>("f32"), &["\"f32\"", "0.5"]);
    assert_fails(metadata.get::<usize>("sizes"), &["\"sizes\"", "an array of i32"]);
    assert_fails(metadata.get::<Vec<usize>>("signed"), &["\"signed\"", "0 or more"]);
    assert_fails(metadata.get::<bool>("string"), &["\"string\"", "true or false"]);
    assert_fails(metadata.require::<f64>("absent"), &["\"absent\" is missing"]);
    let metadata = parse(&patched(&sample(), "string", 12, &[0xff])).unwrap().metadata;
    assert_fails(metadata.get::<String>("string"), &["\"string\"", "not UTF-8"]);
}

#[test]
fn tensors_are_found_in_both_versions_at_any_alignment() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model");
    for (version, alignment) in [(2, None), (3, None), (3, Some(1)), (3, Some(4096))] {
        let mut file = sample();
        file.version = version;
        if let Some(alignment) = alignment {
            file.align(alignment);
        }
        file.write(&path);
        assert_holds(&Gguf::open(&path).unwrap(), &file);
    }
    assert_fails(parse(&sample().align(24).to_bytes()), &["alignment", "24", "power of 2"]);
    assert_fails(parse(&sample().set("general.alignment", 0u32).to_bytes()), &["alignment", "power of 2"]);
}

#[test]
fn a_file_is_known_by_its_magic_or_its_extension() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    sample().write(&path("blob"));
    fs::write(path("config.json"), "{}").unwrap();
    fs::create_dir(path("folder.gguf")).unwrap();
    let found = ["blob", "absent.GGUF", "config.json", "folder.gguf", "absent"].map(|name| is_gguf(&path(name)));
    assert_eq!(found, [true, true, false, false, false]);
}

#[test]
fn a_split_model_opens_by_any_part() {
    let folder = tempfile::tempdir().unwrap();
    let mut file = sample();
    file.align(64);
    // With more parts than tensors, the first has only the metadata.
    for parts in [1, 3, 16] {
        for path in file.write_split(folder.path(), "model", parts) {
            let gguf = Gguf::open(&path).unwrap();
            assert_eq!(gguf.files.len(), parts);
            assert_holds(&gguf, &file);
        }
    }
    let merged = folder.path().join("merged.gguf");
    file.set("split.count", 0u16).write(&merged);
    assert_holds(&Gguf::open(&merged).unwrap(), &file);
}

#[test]
fn parts_that_do_not_fit_together_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (paths, parts) = (sample().write_split(folder.path(), "model", 3), sample().split(3));
    let with_second = |change: &dyn Fn(&mut GgufWriter)| {
        let mut part = parts[1].clone();
        change(&mut part);
        part.write(&paths[1]);
        Gguf::open(&paths[0])
    };
    assert_fails(with_second(&|part| *part = parts[2].clone()), &["00002-of-00003", "not part 2 of 3"]);
    assert_fails(with_second(&|part| _ = part.set("split.tensors.count", 9)), &["00002-of-00003", "28 tensors"]);
    assert_fails(with_second(&|part| _ = part.set("split.no", 3u16)), &["split.no", "only 3 parts"]);
    assert_fails(with_second(&|part| _ = part.tensors.pop()), &["28 tensors", "hold 27"]);
    assert_fails(with_second(&|part| part.tensors[0] = parts[0].tensors[0].clone()), &["two tensors named"]);

    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&paths[1], &renamed).unwrap();
    assert_fails(Gguf::open(&paths[2]), &["part 2 of 3", "missing", "model-00002-of-00003.gguf"]);
    assert_fails(Gguf::open(&renamed), &["part 2 of 3", "must end in \"-00002-of-00003.gguf\""]);
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let with_version = |version| {
        let mut file = sample();
        file.version = version;
        parse(&file.to_bytes())
    };
    assert_fails(with_version(3u32.swap_bytes()), &["big-endian"]);
    assert_fails(with_version(1), &["version 1", "2 and 3"]);
    assert_fails(with_version(4), &["version 4", "2 and 3"]);
    assert_fails(parse(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"), &["git-lfs pointer"]);
    assert_fails(parse(b"tjgg\x03\0\0\0"), &["GGML file"]);
    assert_fails(parse(b"<!DOCTYPE html>"), &["not a GGUF file"]);
    assert_fails(parse(b""), &["empty"]);
}

#[test]
fn another_tensor_type_is_refused_with_those_that_work() {
    for (ggml_type, name) in [(15, "Q8_K"), (31, "Q4_0_4_4"), (1000, "ggml type 1000")] {
        let mut file = sample();
        (file.tensors[2].name, file.tensors[2].ggml_type) = ("odd".into(), ggml_type);
        assert_fails(parse(&file.to_bytes()), &["\"odd\"", name, "BF16", "Q4_K", "IQ4_XS"]);
    }
}

#[test]
fn a_header_that_lies_is_refused() {
    let mut file = sample();
    file.tensors.clear();
    file.floats("a", &[2, 16], &[0.0; 32]).floats("b", &[32], &[0.0; 32]);
    let lie = |name, skip, value: u64| parse(&patched(&file, name, skip, &value.to_le_bytes()));
    assert_fails(lie("string", 4, 1 << 40), &["cut short or damaged"]);
    assert_fails(lie("strings", 8, u64::MAX), &["cut short or damaged"]);
    assert_fails(lie("sizes", 8, 1 << 62), &["cut short or damaged"]);
    assert_fails(lie("u8", 0, 13), &["\"u8\"", "unknown type 13"]);
    assert_fails(lie("sizes", 4, 9), &["\"sizes\"", "array of arrays"]);
    assert_fails(lie("b", 0, 5), &["\"b\"", "5 axes"]);
    assert_fails(lie("b", 4, 1 << 62), &["\"b\"", "too large"]);
    assert_fails(lie("b", 4, 1 << 40), &["cut short"]);
    assert_fails(lie("b", 16, 96), &["\"b\"", "overlaps"]);
    assert_fails(lie("b", 16, 132), &["\"b\"", "out of place"]);
    assert_fails(parse(&file.clone().floats("c", &[1 << 40, 1 << 40, 0], &[]).to_bytes()), &["\"c\"", "too large"]);
    assert_fails(parse(&file.clone().tensor("c", &[33], Storage::Q8_0, vec![0; 68]).to_bytes()), &["33", "of 32"]);
    file.metadata.push(file.metadata[0].clone());
    assert_fails(parse(&file.to_bytes()), &["\"u8\" appears twice"]);
}

#[test]
fn sizes_that_a_large_file_could_hold_are_held_to_the_limits() {
    let huge = 1u64 << 32;
    let mut cases = vec![patched(&sample(), "string", 4, &huge.to_le_bytes())];
    cases.extend(["strings", "sizes"].map(|key| patched(&sample(), key, 8, &huge.to_le_bytes())));
    for count_at in [8, 16] {
        let mut bytes = sample().to_bytes();
        bytes[count_at..][..8].copy_from_slice(&huge.to_le_bytes());
        cases.push(bytes);
    }
    for bytes in cases {
        let memory = allocation_counter::measure(|| assert_fails(Header::read(&bytes[..], 1 << 40), &["limit"]));
        assert!(memory.bytes_max < 10_000, "{memory:?}");
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let bytes = sample().align(1).to_bytes();
    parse(&bytes).unwrap();
    (MAGIC.len()..bytes.len()).for_each(|len| assert_fails(parse(&bytes[..len]), &["cut short"]));
}

#[test]
fn a_large_vocabulary_is_kept_compactly() {
    let tokens: Vec<_> = (0..20_000).map(|id| format!("token{id}")).collect();
    let bytes = GgufWriter::new().set("tokens", tokens).set("types", vec![1i32; 20_000]).to_bytes();
    let memory = allocation_counter::measure(|| _ = parse(&bytes).unwrap());
    assert!(memory.count_total < 100 && memory.bytes_max < 2 * bytes.len() as u64, "{memory:?}");
}

#[test]
fn mutated_files_give_an_error_or_tensors_within_the_file() {
    let original = sample().align(16).to_bytes();
    let header_len = parse(&original).unwrap().tensors[0].offset as usize;
    let (mut random, mut accepted) = (Random::new(13), 0);
    const ROUNDS: usize = 10_000;
    for _ in 0..ROUNDS {
        let mut bytes = original.clone();
        for _ in 0..random.between(1, 3) {
            let at = random.between(0, header_len);
            let edge = (1u64 << random.between(0, 63)).wrapping_mul(random.pick(&[1, 2, u64::MAX]));
            match random.between(0, 4) {
                0 => bytes[at] ^= 1 << random.between(0, 7),
                1 => bytes[at] = random.between(0, 44) as u8,
                2 => bytes[at..at + 8].copy_from_slice(&edge.to_le_bytes()),
                3 => _ = bytes.remove(at),
                _ => bytes.copy_within(at..at + 16, random.between(0, header_len)),
            }
        }
        let memory = allocation_counter::measure(|| {
            let Ok(Header { metadata, tensors }) = parse(&bytes) else { return };
            accepted += 1;
            for key in metadata.keys() {
                let numbers = metadata.get::<Vec<f64>>(key).ok().flatten().map(|numbers| numbers.len());
                let strings = metadata.get::<&Strings>(key).ok().flatten().map(|strings| strings.iter().count());
                assert!(numbers.or(strings).is_none_or(|len| metadata.array_len(key) == Some(len)));
            }
            let mut end = 0;
            for TensorInfo { shape, storage, offset, .. } in tensors {
                assert!(offset >= end);
                end = offset + storage.row_bytes(shape.iter().product()) as u64;
                assert!(end <= bytes.len() as u64);
            }
        });
        assert!(memory.bytes_max < 16 * original.len() as u64, "{memory:?}");
    }
    assert!((ROUNDS / 100..ROUNDS / 2).contains(&accepted), "{accepted} were accepted");
}
