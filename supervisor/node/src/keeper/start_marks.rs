//! Notes when an engine's log passes from one phase of its start to the next.

use std::time::{Duration, Instant};

use ringkeeper_core::StartPhase::{self, Compile, FirstToken, Graphs, Weights};

/// An engine may go back and forth between compiling and capturing graphs, but not this often.
const MAX_MARKS: usize = 32;

/// A line that holds all of these phrases begins that phase.
const MARKS: [(&[&str], StartPhase); 14] = [
    // vLLM. Its older model runner prints the second line in place of the first.
    (&["Loading model from scratch"], Weights),
    (&["Starting to load model"], Weights),
    (&["Model loading took"], Compile),
    (&["Capturing CUDA graphs"], Graphs),
    // It may capture a few graphs to measure them, and autotunes after it has sized the cache.
    (&["KV cache size: "], Compile),
    (&["init engine (", "took"], FirstToken),
    // SGLang.
    (&["Load weight begin"], Weights),
    (&["Load weight end"], Compile),
    (&["] Capture ", " begin"], Graphs),
    (&["] max_total_num_tokens="], FirstToken),
    (&["Engine startup timings"], FirstToken),
    // llama.cpp.
    (&["srv ", ": loading model"], Weights),
    (&["warming up the model with an empty run"], FirstToken),
    (&["srv ", ": model loaded"], FirstToken),
];

#[derive(Default)]
pub(super) struct StartMarks(Vec<(StartPhase, Instant)>);

impl StartMarks {
    /// Reads a line or a frame of a progress bar, and returns whether it begins a phase.
    pub fn read(&mut self, line: &str, now: Instant) -> bool {
        let current = self.0.last().map(|(phase, _)| *phase);
        if current == Some(FirstToken) || self.0.len() >= MAX_MARKS {
            return false;
        }
        let found = MARKS.iter().find(|(phrases, _)| phrases.iter().all(|it| line.contains(it)));
        let entered = found.map(|(_, phase)| *phase).filter(|phase| Some(*phase) != current);
        self.0.extend(entered.map(|phase| (phase, now)));
        entered.is_some()
    }

    /// Each phase that was entered, with the time from `started` until then.
    pub fn since(&self, started: Instant) -> Vec<(StartPhase, Duration)> {
        self.0.iter().map(|(phase, at)| (*phase, at.saturating_duration_since(started))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The marks of a log whose lines come a second apart.
    fn marks(log: &str) -> Vec<(StartPhase, u64)> {
        let (mut marks, started) = (StartMarks::default(), Instant::now());
        for (line, second) in log.lines().zip(0..) {
            marks.read(line, started + Duration::from_secs(second));
        }
        marks.since(started).into_iter().map(|(phase, at)| (phase, at.as_secs())).collect()
    }

    #[test]
    fn vllm_goes_back_to_compiling_after_it_has_measured_its_graphs() {
        let log = "(APIServer pid=7) INFO [utils.py:233] non-default args: {'model': 'm'}
            (EngineCore pid=9) INFO [model_runner.py:421] Loading model from scratch...
            (EngineCore pid=9) INFO [default_loader.py:572] Loading weights took 2.90 seconds
            (EngineCore pid=9) INFO [model_runner.py:461] Model loading took 7.6 GiB memory
            (EngineCore pid=9) INFO [monitor.py:53] torch.compile took 31.20 s in total
            Capturing CUDA graphs (FULL):   0%|          | 0/2 [00:00<?, ?it/s]
            Capturing CUDA graphs (FULL): 100%|##########| 2/2 [00:01<00:00,  1.9it/s]
            (EngineCore pid=9) INFO [kv_cache_utils.py:1218] GPU KV cache size: 603,120 tokens
            Capturing CUDA graphs (PIECEWISE):   0%|          | 0/51 [00:00<?, ?it/s]
            (EngineCore pid=9) INFO [core.py:452] init engine (profile, warmup model) took 48 s
            (APIServer pid=7) INFO Received request: prompt: 'Model loading took'";
        let expected =
            [(Weights, 1), (Compile, 3), (Graphs, 5), (Compile, 7), (Graphs, 8), (FirstToken, 9)];
        assert_eq!(marks(log), expected);
    }

    #[test]
    fn sglangs_list_of_its_arguments_begins_no_phase() {
        let log = "[10:00:00] server_args=ServerArgs(max_total_tokens=None, load_format='auto')
            [10:00:01 TP0] Load weight begin. avail mem=110.21 GB
            [10:00:02 TP0] Load weight end. elapsed=2.90 s, type=Qwen3ForCausalLM
            [10:00:03 TP0] Capture target decode CUDA graph begin. backend=full
            [10:00:04 TP0] Capture target decode CUDA graph end. elapsed=9.10 s
            [10:00:05 TP0] max_total_num_tokens=603120, chunked_prefill_size=8192";
        assert_eq!(marks(log), [(Weights, 1), (Compile, 2), (Graphs, 3), (FirstToken, 5)]);
    }

    #[test]
    fn a_log_that_never_settles_leaves_a_bounded_number_of_marks() {
        let log = "Load weight begin\nLoad weight end\n".repeat(MAX_MARKS);
        assert_eq!(marks(&log).len(), MAX_MARKS);
    }
}
