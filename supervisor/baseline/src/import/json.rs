//! What nccl-tests writes with `-J`.

use serde_json::Value;

use super::{Row, Run, program, version};

/// `None` if it is not JSON.
pub(super) fn read(output: &str) -> Option<Run> {
    let document: Value = serde_json::from_str(output).ok()?;
    let rank = |device: &Value| {
        let text = |key| device[key].as_str().unwrap_or_default().trim().to_owned();
        Some((device["rank"].as_u64()? as u32, (text("hostname"), text("device_info"))))
    };
    let devices = &document["config"]["devices"];
    let mut run = Run {
        program: document["args"][0].as_str().and_then(program),
        nccl: document["nccl_version"].as_u64().map(version),
        ranks: items(devices).filter_map(rank).collect(),
        groups: items(devices).filter_map(|it| it["group"].as_u64()).collect(),
        ..Run::default()
    };
    for result in items(&document["results"]) {
        for half in [&result["out_of_place"], &result["in_place"]] {
            run.has_wrong_results |= half["nwrong"].as_f64().is_some_and(|wrong| wrong > 0.0);
            run.rows.extend(row(result, half));
        }
    }
    Some(run)
}

fn row(result: &Value, half: &Value) -> Option<Row> {
    let (bytes, algorithm_bandwidth) = (result["size"].as_u64()?, half["alg_bw"].as_f64()?);
    Some(Row {
        bytes,
        reduces: result["redop"].as_str().is_some_and(|it| !["", "none"].contains(&it)),
        micros: half["time"].as_f64().unwrap_or(bytes as f64 / algorithm_bandwidth / 1e3),
        algorithm_bandwidth,
        bus_bandwidth: half["bus_bw"].as_f64()?,
    })
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
