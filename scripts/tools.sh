# shellcheck shell=bash
# Installs what is missing and puts it on PATH. System packages come from apt; all else stays in
# $RINGKEEPER_TOOLS, which may be deleted at any time.

target=${CARGO_TARGET_DIR:-$PWD/target}
tools=${RINGKEEPER_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/ringkeeper/tools}

has() { command -v "$1" >/dev/null; }

# stage NAME COMMAND...: runs a command and prints its time, also into $stage_times if that is set.
stage() {
  local stage_name=$1 stage_start=$SECONDS
  "${@:2}"
  printf '%6d s  %s\n' $((SECONDS - stage_start)) "$stage_name" | tee -a "${stage_times:-/dev/null}" >&2
}

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# The arguments are the packages that we are after.
apt_update() {
  if ! has apt-get; then
    echo "Install these with your package manager, and run this again: $*" >&2
    exit 1
  fi
  as_root apt-get update -qq
}

apt_install() {
  apt_update "$@"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

need_build_tools() {
  { has cc && has c++; } || apt_install build-essential
  has protoc || apt_install protobuf-compiler libprotobuf-dev
}

need_packaging_tools() {
  local venv=$tools/packaging
  if [[ ! -x $venv/bin/maturin ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet cargo-zigbuild==0.24.1 maturin==1.17.3 ziglang==0.17.1
  fi
  export PATH=$venv/bin:$PATH
}

# Runs a command, which keeps the processor busy, while the tests' tools are downloaded and unpacked.
# As one pipeline, both are waited for, and an interrupt reaches both.
while_installing_test_tools() {
  { stage "test tools" need_test_tools; stage "real engines" need_engines; } >&2 | "$@"
  # The pipeline ran in subshells, so this shell still lacks the variables.
  need_test_tools
  need_engines
}

need_test_tools() {
  need_python_packages
  need_older_nccl
  has gdb || apt_install gdb
  need_from_conda_forge minio minio-server
  need_from_conda_forge llama-server 'llama.cpp=9222=cpu*'
  has docker || apt_install docker.io
  has chromium || apt_install chromium fonts-dejavu-core
  need_unpacked etcd etcd-server
  need_unpacked promtool prometheus
  need_sshd
  has systemd-analyze || apt_install systemd
  has openssl || apt_install openssl
  need_namespace_tools
  [[ -n $(find /usr/lib* -maxdepth 2 -name faketime) ]] || apt_install libfaketime
}

need_namespace_tools() {
  { has ip && has nft; } || apt_install iproute2 nftables
}

# Unpacked and not installed, as the package would start a system service.
need_unpacked() {
  local program=$1 package=$2
  local folder=$tools/${package%-server}
  export PATH=$PATH:$folder/bin
  has "$program" && return
  apt_update "$package"
  mkdir -p "$folder/bin"
  (cd "$folder" && apt-get download -qq "$package" && dpkg -x ./*.deb all)
  mv "$folder/all/usr/bin/$program" "$folder/bin" && rm -r "$folder"/{all,*.deb}
}

# It needs its system user, so it is installed, with the file by which Debian keeps its service off.
need_sshd() {
  export PATH=$PATH:/usr/sbin
  has sshd && return
  has apt-get && as_root install -D /dev/null /etc/ssh/sshd_not_to_be_run
  apt_install openssh-server
}

need_python_packages() {
  local venv=$tools/venv
  if ! cmp -s scripts/requirements.txt "$venv/requirements.txt"; then
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --requirement scripts/requirements.txt
    cp scripts/requirements.txt "$venv/"
  fi
  export PATH=$venv/bin:$PATH
}

# The NCCL of torch 2.11. It lies in the venv, off its import path, where the tests look for it.
need_older_nccl() {
  local version=2.28.9
  local folder=$tools/venv/nccl-$version
  [[ -d $folder ]] && return
  uv pip install --quiet --python "$tools/venv" --no-deps --target "$folder.partial" "nvidia-nccl-cu13==$version"
  mv "$folder.partial" "$folder"
}

# vLLM and SGLang for a CPU, and the model that they serve in the tests. It needs the test tools.
need_engines() {
  export RINGKEEPER_ENGINES=$tools/engines
  local engine source=integration/engines
  for engine in vllm sglang; do
    unless_current "$RINGKEEPER_ENGINES/$engine" install_engine "$source/$engine.txt" "$source/$engine-plain-cpu"
  done
  unless_current "$RINGKEEPER_ENGINES/model" make_model "$source"/{make_model.py,answers.py,chat_template.jinja}
}

# unless_current FOLDER MAKE SOURCES...: runs `MAKE FOLDER SOURCES...` if the sources have changed.
unless_current() {
  local folder=$1 make=$2 sum
  shift 2
  sum=$(find "$@" -type f -not -name '*.pyc' | sort | xargs cat | sha256sum)
  [[ $(cat "$folder/.made-from" 2>/dev/null) == "$sum" ]] && return
  echo "Making $folder" >&2
  rm -rf "$folder"
  "$make" "$folder" "$@"
  echo "$sum" >"$folder/.made-from"
}

install_engine() {
  local venv=$1 requirements=$2 shim=$3
  uv venv --quiet --python python3 "$venv"
  # A build leaves files beside its source, so the shim is built from a copy.
  cp -r "$shim" "$venv/shim"
  uv pip install --quiet --python "$venv" --no-deps --requirement "$requirements" "$venv/shim"
}

make_model() {
  HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 "$RINGKEEPER_ENGINES/vllm/bin/python" -B "$2" "$1"
}

need_from_conda_forge() {
  local program=$1 package=$2
  local prefix=$tools/${package%%=*}
  export PATH=$PATH:$prefix/bin
  has "$program" && return
  local installer
  installer=$(command -v micromamba mamba conda | head -n 1) || true
  if [[ -z $installer ]]; then
    echo "The tests need $program. Put it or micromamba on PATH, and run this again." >&2
    exit 1
  fi
  "$installer" create --yes --quiet --prefix "$prefix" --channel conda-forge "$package"
}
