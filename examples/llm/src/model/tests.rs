use std::fs;

use super::*;
use crate::testing::{assert_close, on_ranks, tiny_config, tiny_model};

/// Runs sequences of the given lengths, `chunk` tokens of each a step, and returns the logits
/// after each one's last token as rank 0 has them.
fn last_logits(folder: &Path, ranks: usize, lengths: &[u32], chunk: u32) -> Vec<Vec<f32>> {
    let mut by_rank = on_ranks(ranks, |ring| {
        let model = Model::load(folder, ring.rank(), ranks, None).unwrap();
        let mut cache = model.empty_cache();
        let mut logits = Vec::new();
        for start in (0..*lengths.last().unwrap()).step_by(chunk as usize) {
            let unfinished = (0..).zip(lengths).filter(|(_, length)| start < **length);
            let batch = unfinished.map(|(index, &length)| Span {
                start,
                tokens: (start..length.min(start + chunk)).map(|at| at * length % 259).collect(),
                slots: (3 * index..3 * index + 3).collect(),
                predicts: start + chunk >= length,
            });
            logits.extend(model.forward(&batch.collect::<Vec<_>>(), &mut cache, ring).unwrap());
        }
        logits
    });
    by_rank.swap_remove(0)
}

#[test]
fn any_number_of_ranks_computes_what_one_does() {
    let folder = tiny_model(1);
    let whole = last_logits(folder.path(), 1, &[9, 70], 16).concat();
    assert_eq!(whole.len(), 2 * 259);
    for ranks in 2..=6 {
        assert_close(&last_logits(folder.path(), ranks, &[9, 70], 16).concat(), &whole, 1e-4);
    }
}

#[test]
fn logits_depend_on_neither_the_batch_nor_the_chunks() {
    let (folder, lengths) = (tiny_model(1), [1, 33, 64, 90]);
    for ranks in [1, 3, 4] {
        let decoded_alone = lengths.map(|length| last_logits(folder.path(), ranks, &[length], 1));
        for chunk in [1, 5, 90] {
            let batched = last_logits(folder.path(), ranks, &lengths, chunk);
            assert!(batched == decoded_alone.concat(), "{ranks} ranks, chunks of {chunk}");
        }
    }
}

#[test]
fn the_ranks_own_each_kv_head_once() {
    let config = Config::read(tiny_model(1).path()).unwrap();
    for ranks in 1..=config.heads {
        let owned =
            (0..ranks).flat_map(|rank| Share::of(&config, rank, ranks).unwrap().own_kv_heads);
        assert_eq!(owned.collect::<Vec<_>>(), [0, 1], "{ranks} ranks");
    }
}

#[test]
fn a_model_that_does_not_fit_is_refused_with_the_reason() {
    let folder = tiny_model(1);
    let refusal =
        |ranks| format!("{:#}", Model::load(folder.path(), 0, ranks, None).err().unwrap());
    assert!(refusal(7).contains("use at most 6"));

    let mut config = tiny_config();
    config["intermediate_size"] = 51.into();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    assert!(refusal(1).contains("gate_proj.weight has the shape [50, 40]"));

    let weights = fs::File::options().write(true).open(folder.path().join("model.safetensors"));
    weights.unwrap().set_len(20_000).unwrap();
    assert!(refusal(1).contains("cut short"));
}
