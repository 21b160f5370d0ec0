//! Engines that give garbage, and healthy ones that only seem to.

use std::time::Duration;

use ringkeeper_core::spec::Engine as Kind;
use ringkeeper_proto::gateway::Corruption;
use serde_json::json;

use super::harness::{Harness, Settings};
use super::http_stand_in::HttpEngine;
use super::restart_scenario::{KINDS, Scenario};
use super::with_timeout;

const GARBAGE: [&str; 16] = ["!"; 16];

async fn corruption_in(harness: &Harness, epoch: u64) -> Corruption {
    let is_found = |it: &Corruption| it.epoch == epoch;
    let state = harness.controller.wait_for_state(|state| state.corruption.iter().any(is_found));
    state.await.corruption.unwrap()
}

fn corrupt(engine: &HttpEngine) {
    engine.controls.repeats_on.send_replace(Some(|_| true));
}

async fn wait_for_questions(engine: &HttpEngine, count: usize) {
    let mut questions = engine.controls.questions.subscribe();
    with_timeout(questions.wait_for(|asked| *asked >= count)).await.unwrap();
}

#[tokio::test]
async fn a_stream_that_was_sent_garbage_fails_and_its_key_then_gets_a_new_answer() {
    for kind in KINDS {
        let harness = Harness::for_engine(kind).await;
        let mut engine = harness.http_engine(1).await;
        let client = harness.chat_with_key("key", json!({"stream": true}));
        let mut call = engine.call().await;
        call.say(&["One"]).await;
        let mut reply = client.reply().await;
        assert_eq!(reply.text().await, "One");
        corrupt(&engine);
        call.say(&GARBAGE).await;

        let found = corruption_in(&harness, 1).await;
        assert_eq!((found.evidence.len(), found.has_served), (3, false));
        assert!(found.evidence[0].ends_with(r#"repeats "!"; while healthy, it said "1, 2""#));
        assert_eq!(reply.events().await.pop().unwrap()["error"]["code"], "engine_corrupt");
        assert_eq!(harness.get("/health").reply().await.status, 503);

        let mut engine = harness.http_engine(2).await;
        let client = harness.chat_with_key("key", json!({"stream": true}));
        let mut call = engine.call().await;
        call.say(&["Two"]).await;
        call.finish("stop").await;
        assert_eq!(client.reply().await.rest().await, "Two");
    }
}

#[tokio::test]
async fn an_answer_that_no_client_has_seen_begins_anew_and_one_without_garbage_goes_on() {
    let (mut scenario, mut sound) = Scenario::begin(Kind::Vllm, json!({})).await;
    let words: Vec<_> = (0..16).map(|number| format!(" w{number}")).collect();
    sound.say(&words.iter().map(String::as_str).collect::<Vec<_>>()).await;
    let mut stream = scenario.client.reply().await;
    while stream.text().await != " w15" {}

    let whole = scenario.harness.chat(json!({}));
    let mut spoiled = scenario.engine.call().await;
    corrupt(&scenario.engine);
    spoiled.say(&GARBAGE).await;
    assert!(corruption_in(&scenario.harness, 1).await.has_served);

    let mut engine = scenario.harness.http_engine(2).await;
    for _ in 0..2 {
        let mut call = engine.call().await;
        call.say(&[" end"]).await;
        call.finish("stop").await;
    }
    assert_eq!(stream.rest().await, " end");
    assert_eq!(whole.json().await["choices"][0]["message"]["content"], " end");
}

#[tokio::test]
async fn clients_may_all_ask_for_repetition_even_of_a_model_that_tips_into_it_on_a_question() {
    let harness = Harness::for_engine(Kind::Sglang).await;
    let mut engine = harness.http_engine(1).await;
    engine.controls.repeats_on.send_replace(Some(|prompt| !prompt.starts_with("The days")));
    let clients = [(); 4].map(|()| harness.stream());
    for _ in &clients {
        let mut call = engine.call().await;
        call.say(&GARBAGE.repeat(4)).await;
        call.finish("length").await;
    }
    for client in clients {
        assert_eq!(client.reply().await.rest().await, "!".repeat(64));
    }
    // Three questions were recorded, and a check stops at the third, which is answered well.
    wait_for_questions(&engine, 6).await;
    assert_eq!(harness.get("/health").reply().await.status, 200);
}

#[tokio::test]
async fn a_model_that_has_always_repeated_itself_is_not_checked() {
    let harness = Harness::for_engine(Kind::Vllm).await;
    let mut engine = harness.launch(1);
    corrupt(&engine);
    let client = harness.stream();
    let mut call = engine.call().await;
    call.say(&GARBAGE).await;
    call.finish("length").await;
    assert_eq!(client.reply().await.rest().await, GARBAGE.concat());
    assert!(harness.log().contains("will not be detected"));
}

#[tokio::test]
async fn an_engine_that_is_corrupt_again_from_its_start_gets_no_request() {
    let harness = Harness::for_engine(Kind::Vllm).await;
    let mut first = harness.http_engine(1).await;
    let _client = harness.chat(json!({}));
    corrupt(&first);
    first.call().await.say(&GARBAGE).await;
    corruption_in(&harness, 1).await;

    let second = harness.launch(2);
    corrupt(&second);
    assert!(!corruption_in(&harness, 2).await.has_served);
    let state = harness.controller.wait_for_state(|_| true).await;
    assert_eq!((state.answered_epoch, state.token_epoch), (1, 1));
    assert!(second.has_no_call());
}

#[tokio::test]
async fn a_new_gateway_finds_an_idle_engine_corrupt_by_the_answers_that_the_controller_kept() {
    let hang = Duration::from_millis(160);
    let mut harness = Harness::with(Settings { hang, ..Settings::of(Kind::Vllm) }).await;
    let engine = harness.http_engine(1).await;
    let kept = harness.controller.wait_for_state(|_| true).await.healthy_answers;
    harness.kill().await;
    harness.controller.route.send_modify(|route| route.healthy_answers = kept);
    corrupt(&engine);
    harness.start().await;
    corruption_in(&harness, 1).await;
}

#[tokio::test]
async fn an_endless_answer_makes_room_for_the_check_and_goes_on_if_that_passes() {
    let hang = Duration::from_millis(160);
    let harness = Harness::with(Settings { hang, ..Settings::of(Kind::LlamaCpp) }).await;
    let mut engine = harness.http_engine(1).await;
    engine.controls.is_full.send_replace(true);
    let client = harness.stream();
    let mut call = engine.call().await;
    let repeat = async {
        while !call.is_cancelled() {
            call.say(&GARBAGE).await;
            tokio::time::sleep(hang / 32).await;
        }
    };
    with_timeout(repeat).await;

    engine.controls.is_full.send_replace(false);
    let mut call = engine.call().await;
    let so_far = call.last_message()["content"].as_str().unwrap().to_owned();
    call.say(&[" end"]).await;
    call.finish("stop").await;
    assert_eq!(client.reply().await.rest().await, so_far + " end");
}
