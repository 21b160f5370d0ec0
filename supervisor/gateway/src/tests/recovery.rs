//! Answers across the end of an engine, of a controller and of a client.

use ringkeeper_proto::engine::Generation;
use ringkeeper_proto::engine::finish::Reason;
use ringkeeper_proto::gateway::{Route, Traffic};
use serde_json::json;
use tonic::Status;

use super::harness::Harness;

#[tokio::test]
async fn a_stream_leaves_a_frozen_engine_for_the_next_and_loses_and_repeats_nothing() {
    let harness = Harness::new().await;
    let mut frozen = harness.engine(1).await;
    let pending = harness.stream();
    let first = frozen.call().await;
    first.say("one").await;
    first.say(" three").await;
    let mut reply = pending.reply().await;
    let id = reply.event().await.unwrap()["id"].take();
    assert_eq!([reply.text().await, reply.text().await], ["one", " three"]);
    harness.controller.wait_for_state(|state| state.token_epoch == 1).await;

    // Its connection never breaks, and it thaws too late.
    harness.route(2, None);
    first.cancelled().await;
    first.say(" stale").await;

    let mut engine = harness.engine(2).await;
    let second = engine.call().await;
    assert_eq!(second.request, Generation { epoch: 2, generated: vec![3, 6], ..first.request });
    assert_eq!(harness.controller.state.borrow().token_epoch, 1);
    second.finish(" five", Reason::Stop, 9).await;

    assert_eq!(reply.rest().await, " five");
    harness.controller.wait_for_state(|state| state.token_epoch == 2).await;
    let line =
        format!("resumed {} in epoch 2: 3 tokens were computed again\n", id.as_str().unwrap());
    assert_eq!(harness.log().matches(&line).count(), 1, "{}", harness.log());
}

#[tokio::test]
async fn many_answers_survive_a_second_fault_during_the_recovery() {
    let harness = Harness::new().await;
    let mut engine = harness.engine(1).await;
    let mut replies = Vec::new();
    for seed in 0..8 {
        let pending = harness.chat(json!({"stream": true, "seed": seed}));
        let call = engine.call().await;
        call.say("a").await;
        let mut reply = pending.reply().await;
        assert_eq!(reply.text().await, "a");
        replies.push((reply, call));
    }

    let mut short_lived = harness.engine(2).await;
    let _unanswered = short_lived.call().await;
    let mut engine = harness.engine(3).await;
    for _ in 0..8 {
        let call = engine.call().await;
        assert_eq!(call.request.generated, [1]);
        let own_text = call.request.seed.to_string();
        call.stop(&own_text).await;
    }
    for (seed, (reply, _)) in replies.into_iter().enumerate() {
        assert_eq!(reply.rest().await, seed.to_string());
    }
    assert_eq!(harness.log().matches("resumed ").count(), 8);
}

#[tokio::test]
async fn a_request_is_held_until_there_is_an_engine_and_is_not_called_resumed() {
    let harness = Harness::new().await;
    let reply = harness.chat(json!({}));
    harness.engine(1).await.call().await.stop("at last").await;
    assert_eq!(reply.json().await["choices"][0]["message"]["content"], "at last");
    assert!(!harness.log().contains("resumed"));
}

#[tokio::test]
async fn the_controller_hears_what_waits_what_runs_and_how_many_tokens_came() {
    let harness = Harness::new().await;
    let wait_for_state = |active, queued, tokens| {
        harness
            .controller
            .wait_for_state(move |state| state.traffic == Some(Traffic { active, queued, tokens }))
    };
    let _reply = harness.chat(json!({}));
    wait_for_state(0, 1, 0).await;
    let call = harness.engine(1).await.call().await;
    call.say("one").await;
    wait_for_state(1, 0, 1).await;
    call.stop(" two").await;
    wait_for_state(0, 0, 2).await;
}

#[tokio::test]
async fn an_engine_is_asked_again_after_a_failure_but_not_for_ever() {
    let harness = Harness::new().await;
    let mut engine = harness.engine(1).await;
    let pending = harness.stream();
    engine.call().await.say("cut").await;
    engine.call().await.fail(Status::unavailable("busy")).await;
    let call = engine.call().await;
    assert_eq!(call.request.generated, [3]);
    call.stop(" short").await;
    assert_eq!(pending.reply().await.rest().await, "cut short");

    let doomed = harness.chat(json!({}));
    for _ in 0..8 {
        engine.call().await.fail(Status::internal("a bug")).await;
    }
    assert!(doomed.error(502).await["message"].as_str().unwrap().ends_with("a bug"));
}

#[tokio::test]
async fn neither_losing_the_controller_nor_a_stale_route_disturbs_a_stream() {
    let harness = Harness::new().await;
    let mut engine = harness.engine(5).await;
    let pending = harness.stream();
    let call = engine.call().await;

    // A controller that keeps restarting, and knows less than the gateway.
    let stale = Route { epoch: 4, engine: Some(engine.address.to_string()), ..Route::default() };
    for route in [stale, Route { epoch: 5, ..Route::default() }] {
        harness.controller.say_only(route).await;
    }
    call.stop("undisturbed").await;
    assert_eq!(pending.reply().await.rest().await, "undisturbed");
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_generation() {
    let harness = Harness::new().await;
    let mut engine = harness.engine(1).await;
    let waiting = harness.chat(json!({}));
    let call = engine.call().await;
    drop(waiting);
    call.cancelled().await;

    let pending = harness.stream();
    let call = engine.call().await;
    call.say("more").await;
    drop(pending.reply().await);
    call.cancelled().await;
}

#[tokio::test]
async fn a_client_that_does_not_read_stalls_neither_the_engine_nor_another_client() {
    let harness = Harness::new().await;
    let mut engine = harness.engine(1).await;
    let pending = harness.stream();
    let flood = engine.call().await;
    // Far more than the sockets and the engine's connection can hold.
    let text = "x".repeat(32 * 1024);
    for _ in 0..768 {
        flood.say(&text).await;
    }
    flood.stop("").await;

    let other = harness.stream();
    engine.call().await.stop("prompt").await;
    assert_eq!(other.reply().await.rest().await, "prompt");
    assert_eq!(pending.reply().await.rest().await.len(), 768 * text.len());
}

#[tokio::test]
async fn shutting_down_gives_every_open_request_an_error() {
    let mut harness = Harness::new().await;
    let mut engine = harness.engine(1).await;
    let whole = harness.chat(json!({}));
    let _unanswered = engine.call().await;
    let pending = harness.stream();
    let call = engine.call().await;
    call.say("half").await;
    let mut stream = pending.reply().await;
    assert_eq!(stream.text().await, "half");

    harness.shut_down().await;
    assert_eq!(whole.error(503).await["code"], "shutting_down");
    let [last] = stream.events().await.try_into().unwrap();
    assert_eq!(last["error"]["code"], "shutting_down");
}
