//! `supervisor run` on one machine, with scripts that need no torch.

use std::fs;

use ringkeeper_integration::process::{interrupt, kill, terminate};
use ringkeeper_integration::{Lab, wait_for};

use super::{await_nothing_left, finish, run, sorted_lines};

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let lab = Lab::new();
    lab.write("job.py", "open('ran', 'w')");
    for (flags, words) in [
        ("--numa_binding node job.py", "--numa-binding is not supported"),
        ("--logs-specs mine job.py", "--logs-specs is not supported"),
        ("--print-completion bash", "--print-completion is not supported"),
        ("--rdzv-backend etcd job.py", "--rdzv-backend \"etcd\""),
        ("--rdzv-conf protocol=https job.py", "--rdzv-conf cannot take"),
        ("--nproc-per-node 0 job.py", "--nproc-per-node"),
        ("--nnodes 3:2 job.py", "--nnodes"),
        ("--nnodes 2 --node-rank 2 job.py", "--node-rank"),
        ("--signals-to-handle SIGKILL job.py", "--signals-to-handle"),
        ("--collective-timeout 5 job.py", "with its unit"),
        ("--no-python -m job", "--no-python cannot go with --module"),
        ("--no-python ./job.py", "chmod +x"),
        ("--unheard-of job.py", "--unheard-of"),
        ("missing.py", "\"missing.py\" was not found"),
    ] {
        let ran = finish(&mut run(&lab, flags));
        assert!(ran.code == Some(2) && ran.stderr.contains(words), "{flags}: {ran:?}");
    }
    assert!(!lab.path("ran").exists());
}

#[test]
fn a_program_gets_its_words_as_they_are() {
    let lab = Lab::new();
    let mut command = run(&lab, "--virtual-local-rank --role {nodes}\" sh -c");
    command.args([r#"echo "$LOCAL_RANK $CUDA_VISIBLE_DEVICES $ROLE_NAME $0""#, "{vars.x} 'é'"]);
    command.envs([("PET_NO_PYTHON", "1"), ("PET_NPROC_PER_NODE", "gpu"), ("PET_MODULE", "0")]);
    let ran = finish(command.env("CUDA_VISIBLE_DEVICES", "4,6"));
    let expected = [r#"0 4 {nodes}" {vars.x} 'é'"#, r#"0 6 {nodes}" {vars.x} 'é'"#];
    assert_eq!((ran.code, sorted_lines(&ran.stdout)), (Some(0), expected.into()), "{ran:?}");
}

#[test]
fn a_script_that_fails_at_once_is_tried_twice_or_as_often_as_asked() {
    let lab = Lab::new();
    lab.write(
        "job.py",
        "import os\nprint(os.environ['TORCHELASTIC_RESTART_COUNT'])\nimport nonesuch",
    );
    for (flags, attempts) in
        [("", "0\n1\n"), ("--max-restarts 0", "0\n"), ("--max-restarts 2", "0\n1\n2\n")]
    {
        let ran = finish(run(&lab, flags).arg("job.py"));
        assert_eq!((ran.code, ran.stdout.as_str()), (Some(1), attempts), "{ran:?}");
        assert!(
            ran.stderr.contains("\nModuleNotFoundError: No module named 'nonesuch'"),
            "{ran:?}"
        );
    }
}

#[test]
fn a_signal_reaches_the_script_as_itself_and_nothing_outlives_the_command() {
    let lab = Lab::new();
    let job = "import os, signal, sys, time\n\
               def save(number, _):\n    print('saved on', signal.Signals(number).name)\n    sys.exit()\n\
               signal.signal(signal.SIGTERM, save), signal.signal(signal.SIGINT, save)\n\
               print('ready', os.environ['RANK'])\n\
               while True: time.sleep(0.1)";
    lab.write("job.py", job);
    let start = || {
        let up = lab.spawn(run(&lab, "--nproc-per-node 2 job.py"));
        ["ready 0", "ready 1", "pids by rank"].iter().for_each(|text| _ = up.await_text(text));
        up
    };
    for (send, name) in [(terminate as fn(u32), "SIGTERM"), (interrupt, "SIGINT")] {
        let mut up = start();
        send(up.pid());
        assert_eq!(up.await_exit(), Some(1));
        assert_eq!(up.terminal().matches(&format!("saved on {name}")).count(), 2);
    }
    assert!(lab.faults().is_empty());

    let (first, second) = (start(), start());
    [first.pid(), second.pid()].into_iter().for_each(kill);
    await_nothing_left(&lab);
}

/// The stand-in has no process groups at all.
#[test]
fn the_hook_keeps_sitecustomize_and_steps_aside_for_an_unknown_torch() {
    let lab = Lab::new();
    fs::create_dir_all(lab.path("site/torch")).unwrap();
    lab.write("site/sitecustomize.py", "MINE = 'mine'");
    lab.write("site/torch/__init__.py", "__version__ = '99.0'");
    lab.write("site/torch/distributed.py", "def is_initialized(): return True");
    lab.write("job.py", "import sitecustomize, torch.distributed\nprint(sitecustomize.MINE)");
    let ran = finish(run(&lab, "job.py").env("PYTHONPATH", lab.path("site")));
    assert_eq!((ran.code, ran.stdout.as_str()), (Some(0), "mine\n"), "{ran:?}");
    assert_eq!(ran.stderr.matches("does not know torch 99.0, and steps aside").count(), 1);
}

#[test]
fn a_parked_copy_imports_as_its_rank_did_or_else_starts_cold() {
    let lab = Lab::new();
    super::sdk::install(&lab);
    let slow = "import os\nMODE, AHEAD = os.getenv('MODE'), 'RINGKEEPER_PARKED' in os.environ\n\
                import colorsys\nopen(f'imported-ahead-{AHEAD}', 'w')";
    lab.write("site/slow.py", slow);
    let job = "import os, sys, time, ringkeeper\n\
               assert 'MODE' not in os.environ and not sys.stdin.read()\n\
               os.environ['MODE'] = 'fast'\n\
               import slow\n\
               ringkeeper.progress()\n\
               if os.environ['TORCHELASTIC_RESTART_COUNT'] == '1':\n    \
                   print(slow.MODE, 'ahead' if slow.AHEAD else 'cold'), sys.exit()\n\
               time.sleep(600)";
    lab.write("job.py", job);
    let restart = || {
        // The last run may have parked a second copy.
        let _ = fs::remove_file(lab.path("imported-ahead-True"));
        let mut command = run(&lab, "--preload slow job.py");
        command.env("PYTHONPATH", lab.path("site"));
        let mut up = lab.spawn(command);
        wait_for("the parked copy", || fs::remove_file(lab.path("imported-ahead-True")).ok());
        kill(lab.await_running_after(0).pids()[0]);
        assert_eq!(up.await_exit(), Some(0));
        up.terminal()
    };
    assert!(restart().contains("fast ahead"));

    // The script's own module must win, which it cannot in a copy that has the other already.
    lab.write("colorsys.py", "");
    let terminal = restart();
    assert!(terminal.contains("fast cold") && terminal.contains("colorsys.py has the name"));
}
