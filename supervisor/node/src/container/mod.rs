//! Runs a rank in a container. This uses Docker's API, since killing a `docker run` would leave its
//! container running.

mod caches;
mod docker;
mod parked;
mod pull;
mod seccomp;
mod shm_cleanup;
mod spec;

use std::future::pending;
use std::os::fd::OwnedFd;
use std::time::Duration;

use bollard::container::{AttachContainerResults, LogOutput};
use bollard::errors::Error;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, KillContainerOptions,
};
use futures_util::{Stream, StreamExt};
use ringkeeper_host::process::{self, Identity, Sample, Stat};
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

pub use self::caches::prune_cache;
use self::docker::{Docker, describe_error};
pub(crate) use self::docker::{MARKER_SUFFIX, remove_by_marker};
use self::parked::ImageVariables;
pub(crate) use self::spec::{ContainerSpec, LaunchContext, PROGRAM, text};
use crate::keeper::protocol::Ending;
use crate::keeper::workload::WorkloadEvent;

/// How long the output may trail a container's end, and how long its program may trail its start.
const MAX_LAG: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DesiredState {
    Run,
    Terminate,
    Kill,
}

pub(crate) struct Container {
    desired: watch::Sender<DesiredState>,
    /// The channel closes once the container has been removed.
    events: mpsc::UnboundedReceiver<WorkloadEvent>,
    /// Takes the launch that wakes a parked container.
    waker: Option<oneshot::Sender<ContainerSpec>>,
}

impl Container {
    pub fn start(
        mut container: ContainerSpec,
        is_parked: bool,
        pipes: [OwnedFd; 2],
    ) -> Result<Self, String> {
        let [out, err] =
            pipes.map(|it| pipe::Sender::from_owned_fd(it).map_err(|it| it.to_string()));
        let pipes = [out?, err?];
        let ((desired, desired_state), (events, received)) =
            (watch::channel(DesiredState::Run), mpsc::unbounded_channel());
        let (waker, woken) = is_parked.then(oneshot::channel).unzip();
        if is_parked {
            (container.body.open_stdin, container.body.stdin_once) = (Some(true), Some(true));
        }
        tokio::spawn(async move {
            let ending = run(&mut container, pipes, desired_state, woken, &events)
                .await
                .unwrap_or_else(Ending::NotStarted);
            let _ = events.send(WorkloadEvent::Reaped { root: Some(ending), is_gone: false });
            remove_by_marker(container.marker).await;
        });
        Ok(Self { desired, events: received, waker })
    }

    pub fn wake(&mut self, launch: ContainerSpec) {
        if let Some(waker) = self.waker.take() {
            let _ = waker.send(launch);
        }
    }

    pub fn terminate(&self) {
        self.request(DesiredState::Terminate);
    }

    pub fn kill(&self) {
        self.request(DesiredState::Kill);
    }

    pub fn was_ordered(&self) -> bool {
        *self.desired.borrow() != DesiredState::Run
    }

    /// Waits for the container to start, end or be removed. Safe to cancel.
    pub async fn next_event(&mut self) -> WorkloadEvent {
        self.events.recv().await.unwrap_or(WorkloadEvent::Reaped { root: None, is_gone: true })
    }

    fn request(&self, new: DesiredState) {
        self.desired
            .send_if_modified(|desired| std::mem::replace(desired, new.max(*desired)) < new);
    }
}

async fn run(
    container: &mut ContainerSpec,
    mut pipes: [pipe::Sender; 2],
    mut desired_state: watch::Receiver<DesiredState>,
    woken: Option<oneshot::Receiver<ContainerSpec>>,
    events: &mpsc::UnboundedSender<WorkloadEvent>,
) -> Result<Ending, String> {
    let get_ready = async {
        let docker = docker::connect(&container.socket).await?;
        pull::ensure_image(&docker, container.image(), &mut pipes[1]).await?;
        let image = ImageVariables::of(&docker, container.image()).await;
        Ok::<_, String>((docker, image))
    };
    let (docker, image) = tokio::select! {
        ready = get_ready => ready?,
        _ = desired_state.changed() => return Ok(Ending::Signal(Signal::TERM.as_raw())),
    };

    // From here on nothing is cancelled, or a container could appear after its removal.
    caches::prune(&docker, container, &mut pipes[1]).await;
    image.keep_python_path(container);
    let name = &container.name.clone();
    let mut output = create_and_start(&docker, container, container.body_for_rdma()).await;
    if output.as_ref().is_err_and(|error| error.contains("rlimit")) {
        let warning = "warning: this Docker may not raise memlock or stack, so RDMA may not work\n";
        let _ = pipes[1].write_all(warning.as_bytes()).await;
        remove_by_marker(container.marker.clone()).await;
        output = create_and_start(&docker, container, container.body.clone()).await;
    }
    let AttachContainerResults { output, input } = output?;
    let output = tokio::spawn(forward(output, pipes));

    let init = find_init(&docker, name).await;
    let supervise = async {
        if let Some(ancestor) = init.as_ref().map(|init| init.pid) {
            let pid = timeout(MAX_LAG, first_child(ancestor)).await.unwrap_or(ancestor);
            let _ = events.send(WorkloadEvent::Started { pid, ancestor });
        }
        if let Some(woken) = woken {
            let wake = async {
                if let Ok(launch) = woken.await {
                    parked::wake(container, launch, image, input).await;
                }
            };
            tokio::select! {
                () = wake => {}
                _ = desired_state.wait_for(|desired| *desired != DesiredState::Run) => {}
            }
        }
        let sample = init.as_ref().and_then(|init| Sample::read(&Stat::open(init.pid)?));
        if sample.is_some_and(|init| !init.is_inspectable) {
            let (docker, container) = (docker.clone(), container.clone());
            tokio::spawn(async move {
                shm_cleanup::watch(&docker, &container.name, &container.marker).await
            });
        }
        apply_desired_state(&docker, name, init.as_ref(), desired_state).await
    };
    let ending = tokio::select! {
        ending = ending(&docker, name) => ending,
        never = supervise => never,
    };
    let _ = timeout(MAX_LAG, output).await;
    Ok(ending)
}

async fn create_and_start(
    docker: &Docker,
    container: &ContainerSpec,
    body: ContainerCreateBody,
) -> Result<AttachContainerResults, String> {
    let name = container.name.as_str();
    docker::write_marker(container)
        .map_err(|error| format!("cannot note its container: {error}"))?;
    let stdin = body.open_stdin == Some(true);
    let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
    docker.create_container(Some(options), body).await.map_err(describe_error)?;
    let options = AttachContainerOptions {
        stream: true,
        stdin,
        stdout: true,
        stderr: true,
        ..Default::default()
    };
    let output = docker.attach_container(name, Some(options)).await.map_err(describe_error)?;
    docker.start_container(name, None).await.map_err(describe_error)?;
    Ok(output)
}

/// Finds Docker's init process in the container, which forwards signals and reaps children.
async fn find_init(docker: &Docker, name: &str) -> Option<Identity> {
    let pid = docker.inspect_container(name, None).await.ok()?.state?.pid?;
    Identity::of(pid.try_into().ok()?)
}

async fn first_child(parent: u32) -> u32 {
    loop {
        match process::descendants(parent).first() {
            Some(child) => return *child,
            None => sleep(Duration::from_millis(5)).await,
        }
    }
}

/// Signals the container whenever the desired state asks for it. It never returns.
async fn apply_desired_state(
    docker: &Docker,
    name: &str,
    init: Option<&Identity>,
    mut desired_state: watch::Receiver<DesiredState>,
) -> Ending {
    let send = async |signal: &str| {
        let options = KillContainerOptions { signal: signal.into() };
        docker.kill_container(name, Some(options)).await
    };
    let mut gently = desired_state.clone();
    tokio::select! {
        _ = desired_state.wait_for(|desired| *desired == DesiredState::Kill) => {}
        () = async {
            if gently.wait_for(|desired| *desired == DesiredState::Terminate).await.is_ok() {
                let _ = (send("TERM").await, send("CONT").await);
            }
            pending().await
        } => {}
    }
    // A direct signal works even while Docker is starved of memory, if we are allowed to send it.
    init.inspect(|init| init.signal(Signal::KILL));
    loop {
        let _ = send("KILL").await;
        sleep(MAX_LAG).await;
    }
}

async fn ending(docker: &Docker, name: &str) -> Ending {
    let code = match docker.wait_container(name, None).next().await {
        Some(Ok(ended)) => ended.status_code,
        Some(Err(Error::DockerContainerWaitError { code, .. })) => code,
        // This is the code that `docker run` exits with when Docker itself fails.
        Some(Err(_)) | None => 125,
    };
    match code as i32 {
        code @ 129..=192 => Ending::Signal(code - 128),
        code => Ending::Code(code),
    }
}

async fn forward(
    mut output: impl Stream<Item = Result<LogOutput, Error>> + Unpin,
    mut pipes: [pipe::Sender; 2],
) {
    while let Some(Ok(chunk)) = output.next().await {
        let pipe = &mut pipes[usize::from(matches!(chunk, LogOutput::StdErr { .. }))];
        let _ = pipe.write_all(chunk.as_ref()).await;
    }
}
