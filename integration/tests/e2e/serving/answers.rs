//! What it answers when no rank fails.

use ringkeeper_integration::Lab;
use ringkeeper_integration::llm::{MODEL, Server, fetch};
use serde::Deserialize;
use serde_json::{Value, json};

use super::python;

#[derive(Deserialize)]
struct Reference {
    model: String,
    ranks: u32,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    path: String,
    request: Value,
    text: String,
    usage: Value,
}

#[test]
fn greedy_text_equals_that_of_transformers() {
    fetch(MODEL);
    let lab = Lab::new();
    let ran = python("reference.py").arg(MODEL).arg(lab.path("models")).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    let references: Vec<Reference> = serde_json::from_slice(&ran.stdout).unwrap();
    assert_eq!(references.len(), 5);

    for Reference { model, ranks, cases } in references {
        let server = Server::start_with(&model, ranks);
        for case in cases {
            let (status, answer) = server.post(&case.path, case.request.to_string());
            assert_eq!(status, 200, "{answer}");
            let choice = &answer["choices"][0];
            let text = choice["text"].as_str().or(choice["message"]["content"].as_str());
            assert_eq!(text, Some(case.text.as_str()), "{model}: {}", case.request);
            for count in ["prompt_tokens", "completion_tokens"] {
                assert_eq!(answer["usage"][count], case.usage[count], "{model}: {}", case.request);
            }
        }
    }
}

#[test]
fn bad_requests_are_refused_and_harm_no_other_stream() {
    let server = Server::start();
    let stream = server.endless_streams(1).remove(0);
    let asking = |prompt: Value| json!({"model": MODEL, "prompt": prompt}).to_string();
    for (body, expected, words) in [
        ("{\"prompt\": ".to_owned(), 400, "JSON"),
        (asking(json!({"a": 1})), 400, "prompt"),
        (asking(json!("")), 400, "empty"),
        (asking(json!([49_152])), 400, "below 49152"),
        (asking(json!(vec![1; 8192])), 400, "context is 8192"),
        (asking(json!("word ".repeat(3_000_000))), 400, "context of 8192"),
        (asking(json!("word ".repeat(4_000_000))), 413, "at most"),
    ] {
        let (status, answer) = server.post("/v1/completions", body);
        let message = answer["error"]["message"].as_str().unwrap_or_default();
        assert!(status == expected && message.contains(words), "{status} {answer}");
        stream.await_more(1);
    }

    let text = stream.text();
    drop(stream);
    assert_eq!(server.endless_streams(1)[0].await_text(text.len()), text);
    assert!(server.lab.faults().is_empty());
}
