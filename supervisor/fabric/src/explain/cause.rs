//! The causes that are known, what each means and how it is fixed.

use serde::Serialize;
use strum::IntoStaticStr;

/// A cause of failure. Where a log shows several, one earlier in this list may have caused a later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    /// A GPU has failed.
    GpuFault,
    /// The machine or the container ran out of memory.
    HostOutOfMemory,
    /// The CUDA libraries do not fit the driver.
    DriverMismatch,
    /// Fabric Manager is not running, or was restarted without a reset of the GPUs.
    FabricManager,
    /// An RDMA port or adapter failed while the job ran.
    RdmaLinkDown,
    /// The ranks run different versions of NCCL.
    NcclVersionMismatch,
    /// Some ranks use RDMA and others use sockets.
    TransportMismatch,
    /// Two ranks use the same GPU.
    DuplicateGpu,
    /// Gloo or NCCL uses an interface that does not lead to the other nodes.
    WrongInterface,
    /// NCCL cannot open the RDMA devices.
    RdmaDeviceUnavailable,
    /// `NCCL_NET` names a network whose plugin did not load.
    NetPluginMissing,
    /// `NCCL_IB_GID_INDEX` names an entry that is empty or wrong.
    GidIndexWrong,
    /// The RDMA device could not pin memory.
    MemoryRegistrationFailed,
    /// `/dev/shm` is full.
    ShmTooSmall,
    /// A segment in `/dev/shm` cannot be opened, though there is room.
    ShmUnusable,
    /// PCIe ACS or the IOMMU diverts traffic between devices.
    PcieAcsEnabled,
    /// Two GPUs cannot reach each other's memory.
    P2pUnsupported,
    /// A GPU has too little free memory.
    GpuOutOfMemory,
    /// Ray, Slurm or MPI lost a whole node.
    NodeLost,
    /// The job wants more GPUs than it can see.
    TooFewGpus,
    /// The program refused its arguments.
    InvalidArguments,
    /// The model's files are not there, or may not be downloaded.
    ModelNotFound,
    /// The engine cannot run this model on this GPU.
    ModelUnsupported,
    /// A checkpoint or another file cannot be written.
    WriteFailed,
    /// The loss or the gradient is NaN or infinite.
    NonFiniteLoss,
    /// The ranks entered a collective with different operations or shapes.
    CollectiveMismatch,
    /// Each process of an nccl-tests launch ran alone.
    SeparateWorlds,
    /// A rank ended before its peers, with no deeper cause in the log.
    RankExited,
    /// Two RDMA devices cannot reach each other.
    RdmaPeerUnreachable,
    /// NCCL cannot open a TCP connection to a peer.
    PeerUnreachable,
    /// The ranks never met at their store.
    RendezvousFailed,
    /// The port on which a server should listen is taken.
    PortInUse,
    /// Ranks wait in a collective that another has not entered.
    RankStuck,
    /// A signal or a scheduler ended the job, and no rank had failed.
    StoppedFromOutside,
    /// NCCL uses TCP between nodes.
    SocketFallback,
}

impl Cause {
    /// The cause's name in output, such as `gpu-fault`.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// What the cause means, in one sentence.
    pub fn meaning(self) -> &'static str {
        self.words()[0]
    }

    /// How the cause is usually fixed.
    pub fn advice(self) -> &'static str {
        self.words()[1]
    }

    /// The cause's meaning and its advice.
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::GpuFault => [
                "a GPU has failed",
                "No setting helps. Drain the node, reset the GPU or reboot, and check its power \
                 and cooling before it is used again.",
            ],
            Self::HostOutOfMemory => [
                "the machine or the container ran out of memory, and a process was killed for it",
                "Leave more memory free, or raise the container's limit. On GB10 the GPU draws on \
                 the same memory: lower --gpu-memory-utilization, offload less, skip FlashInfer's \
                 autotuning, and under Ray set RAY_memory_monitor_refresh_ms=0.",
            ],
            Self::DriverMismatch => [
                "the CUDA libraries do not fit the driver",
                "Use a build for the CUDA version that nvidia-smi shows, or update the driver and \
                 reboot. For error 803, put the host's driver libraries ahead of the image's \
                 compat folder in LD_LIBRARY_PATH.",
            ],
            Self::FabricManager => [
                "NVSwitch's Fabric Manager is not running, or was restarted without a GPU reset",
                "Enable nvidia-fabricmanager, at exactly the driver's version. After restarting \
                 it, reset the GPUs (nvidia-smi -r) or reboot. If only NVLS fails, \
                 NCCL_NVLS_ENABLE=0 avoids it at a cost in speed.",
            ],
            Self::RdmaLinkDown => [
                "an RDMA port or adapter failed while the job ran",
                "Check that node's cables, its dmesg and its ports' error counters \
                 (ibqueryerrors, or ethtool -S). Drain the node if it happens again.",
            ],
            Self::NcclVersionMismatch => [
                "the ranks run different versions of NCCL",
                "Install the same NCCL on every node. `supervisor doctor` compares the builds.",
            ],
            Self::TransportMismatch => [
                "some ranks use RDMA and others, which have none, use sockets",
                "Repair RDMA where it is missing (`supervisor doctor` says what is wrong), or set \
                 NCCL_IB_DISABLE=1 on every node.",
            ],
            Self::DuplicateGpu => [
                "two ranks use the same GPU",
                "Start at most one rank for each GPU, and have each select its device by \
                 LOCAL_RANK before the first collective.",
            ],
            Self::WrongInterface => [
                "Gloo or NCCL uses a network interface that does not lead to the other nodes",
                "On each node, set NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and TP_SOCKET_IFNAME to \
                 the cabled interface. In a job file, that is {node.interface}.",
            ],
            Self::RdmaDeviceUnavailable => [
                "NCCL cannot open the RDMA devices that it should use",
                "Pass /dev/infiniband into the container (--device /dev/infiniband --ulimit \
                 memlock=-1), and check that NCCL_IB_HCA names devices that ibv_devinfo lists there.",
            ],
            Self::NetPluginMissing => [
                "NCCL_NET names a network whose plugin did not load",
                "Install the plugin where the ranks run and put its folder in LD_LIBRARY_PATH, or \
                 unset NCCL_NET. With NCCL_DEBUG=INFO, the NET/Plugin lines say which library is \
                 missing.",
            ],
            Self::GidIndexWrong => [
                "NCCL_IB_GID_INDEX names an entry that is empty or wrong on this node",
                "Unset NCCL_IB_GID_INDEX, or give each node the RoCE v2 entry of its own IPv4 \
                 address, which can move at a reboot. In a job file, that is {node.gid_index}.",
            ],
            Self::MemoryRegistrationFailed => [
                "the RDMA device could not pin memory",
                "Lift the memlock limit where the ranks run: `ulimit -l unlimited`, --ulimit \
                 memlock=-1 or LimitMEMLOCK=infinity. If it is lifted already, on a DGX Spark with \
                 Linux 7.0, boot with kho=off.",
            ],
            Self::ShmTooSmall => [
                "/dev/shm has no room left",
                "Start the container with --ipc host or a larger --shm-size, or mount a larger \
                 tmpfs on /dev/shm.",
            ],
            Self::ShmUnusable => [
                "a segment in /dev/shm cannot be opened, though there is room",
                "Make /dev/shm writable (mode 1777), and the same for all ranks of a node. If \
                 segments vanish, set RemoveIPC=no in logind.conf. If the size is 0 and the name \
                 garbled, look for a NUMA node without memory. NCCL_SHM_DISABLE=1 avoids it at a \
                 cost in speed.",
            ],
            Self::PcieAcsEnabled => [
                "PCIe ACS or the IOMMU diverts traffic between devices",
                "Turn ACS off in the firmware or with setpci, and boot with iommu=pt. Until then, \
                 NCCL_NET_GDR_LEVEL=0 and NCCL_P2P_DISABLE=1 avoid it at a cost in speed.",
            ],
            Self::P2pUnsupported => [
                "two GPUs cannot reach each other's memory",
                "See which pairs can with `nvidia-smi topo -p2p r`. Try NCCL_P2P_DISABLE=1, and \
                 make sure that it reaches every worker, Ray's too. An engine also needs \
                 --disable-custom-all-reduce (SGLang: or --enable-p2p-check).",
            ],
            Self::GpuOutOfMemory => [
                "a GPU has too little free memory",
                "End whatever else holds its memory, or ask for less (--gpu-memory-utilization, \
                 the batch size). NCCL needs room for its buffers too.",
            ],
            Self::NodeLost => [
                "a whole node stopped answering",
                "Read that node's dmesg and its launcher's log (Ray: raylet.out) for a reboot, a \
                 preemption or a lack of memory. If it stayed up, check the network and any \
                 firewall between it and the head.",
            ],
            Self::TooFewGpus => [
                "the job wants more GPUs than it can see",
                "Match --nproc-per-node or the parallel sizes to what nvidia-smi lists where the \
                 ranks run, and check CUDA_VISIBLE_DEVICES. Under Ray, `ray status` must show \
                 every GPU, and each node's VLLM_HOST_IP must be the address that Ray has for it.",
            ],
            Self::InvalidArguments => [
                "the program refused its arguments",
                "Change the option that the quoted line names. Options differ between versions, \
                 so compare with this version's --help. A model with code of its own needs \
                 --trust-remote-code.",
            ],
            Self::ModelNotFound => [
                "the model cannot be found or downloaded",
                "Check the path on every node, and that it is mounted into the container. For a \
                 name on the Hugging Face Hub, check its spelling and the network, and set \
                 HF_TOKEN if it is gated or private.",
            ],
            Self::ModelUnsupported => [
                "this engine cannot run the model's architecture or number format here",
                "Use a newer engine and transformers, or a copy of the model in a format that \
                 this GPU supports.",
            ],
            Self::WriteFailed => [
                "a checkpoint or another file cannot be written",
                "Check the free space, the inodes and the quota of the volume that it goes to, \
                 and of TMPDIR. On a shared file system, read dmesg too. Do not resume from the \
                 file that was being written.",
            ],
            Self::NonFiniteLoss => [
                "the loss or the gradient is NaN or infinite",
                "A restart usually meets it again at the same step. Resume from an earlier \
                 checkpoint with a lower learning rate, with bf16 in place of fp16, or past that \
                 batch. If it always starts on one GPU, test that GPU.",
            ],
            Self::CollectiveMismatch => [
                "the ranks entered a collective with different operations or shapes",
                "Have every rank call the same collectives in the same order with the same shapes. \
                 TORCH_DISTRIBUTED_DEBUG=DETAIL shows where they part.",
            ],
            Self::SeparateWorlds => [
                "each process made a world of its own, so no link between them was measured",
                "Build nccl-tests again with MPI: `make clean`, then `make MPI=1`. Launch it with \
                 the MPI that it was built with.",
            ],
            Self::RankExited => [
                "a rank ended before its peers, and the log shows no deeper cause",
                "Read that rank's last lines and its node's dmesg, then restart all ranks. \
                 NCCL_DEBUG=INFO says more about errors inside NCCL.",
            ],
            Self::RdmaPeerUnreachable => [
                "two RDMA devices cannot reach each other",
                "In a ring with no switch, cable each port 0 to the next port 1 and set \
                 NCCL_IB_SUBNET_AWARE_ROUTING=1. Across switches, use a routable GID. If the rails \
                 are separate, set NCCL_CROSS_NIC=0.",
            ],
            Self::PeerUnreachable => [
                "NCCL cannot open a TCP connection to a peer",
                "Open the firewall between the nodes for all ports, since NCCL picks its own. If \
                 that address is on a network that the nodes do not share, set NCCL_SOCKET_IFNAME \
                 to one that they do.",
            ],
            Self::RendezvousFailed => [
                "the ranks never met at their store",
                "Give each job a free port of its own. Name the head by a host name that every \
                 node resolves to it, and check that all nodes started and no firewall is between.",
            ],
            Self::PortInUse => [
                "the port on which the server should listen is taken",
                "End what holds it (ss -ltnp), or choose another. In a job file, {engine_port} is \
                 a free one.",
            ],
            Self::RankStuck => [
                "ranks wait in a collective that another has not entered",
                "See what that rank is doing (py-spy dump --pid PID). Move slow work of one rank, \
                 such as preparing data or compiling, ahead of the job, or lengthen the timeout.",
            ],
            Self::StoppedFromOutside => [
                "a signal or a scheduler ended the job, and no rank had failed",
                "SIGHUP means that the terminal closed: start the job under tmux or `supervisor \
                 up -d`, since nohup does not protect torchrun. For a time limit or a preemption, \
                 ask for more time or resume from a checkpoint.",
            ],
            Self::SocketFallback => [
                "NCCL uses TCP between nodes, which is far slower than RDMA",
                "If the nodes have RDMA, install libibverbs1 and ibverbs-providers in the image, \
                 pass /dev/infiniband in, and leave NCCL_IB_DISABLE unset.",
            ],
        }
    }
}
