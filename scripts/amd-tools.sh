# Sourced after environment.sh. `prepare_amd_tools` installs what compiles and disassembles AMD
# kernels on a machine with no AMD GPU, and says so where it cannot.

prepare_llvm() {
  local tool missing=""
  for tool in clang-22 ld.lld-22 llvm-objdump-22; do
    command -v $tool >/dev/null || missing=yes
  done
  [ -n "$missing" ] || return 0
  install_packages {clang,lld,llvm}-22 && return 0
  echo "The AMD tools need the packages clang-22, lld-22 and llvm-22. Install them." >&2
  return 1
}

prepare_hiprtc() {
  # With the hardware comes ROCm, if only inside torch.
  if has_amd_gpu || [ -e "${ROCM_PATH:-/opt/rocm}/lib/libhiprtc.so" ]; then return 0; fi
  if [ ! -e "$venv/rocm.installed" ]; then
    local conda
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
      echo "The AMD tools need hipRTC. Set ROCM_PATH, or install micromamba to fetch it." >&2
      return 1
    fi
    echo "Installing hipRTC in $venv/rocm" >&2
    "$conda" create --quiet --yes --prefix "$venv/rocm" --override-channels --channel conda-forge \
      hip-runtime-amd=6.3.3 rocm-comgr=6.3.3 rocm-device-libs=6.4.3 >/dev/null || return 1
    touch "$venv/rocm.installed"
  fi
  export ROCM_PATH=$venv/rocm
}

# The interpreter is proven on this version's kernels. It stands apart, as torch pins its own, and
# comes last on the path, for a torch that brings none.
prepare_triton() {
  echo "$venv/triton" >"$(python -c 'import site; print(site.getsitepackages()[0])')/triton.pth"
  [ ! -e "$venv/triton.installed" ] || return 0
  echo "Installing Triton in $venv/triton" >&2
  python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
    --target "$venv/triton" triton==3.9.0 >&2 && touch "$venv/triton.installed"
}

# hipRTC 6.4 on the comgr of ROCm 7.0, which knows gfx950. It is unpacked with its own glibc, and
# nothing is installed on the system.
prepare_newer_hiprtc() {
  local folder=$venv/hiprtc-sid keys=/usr/share/keyrings/debian-archive-keyring.gpg package
  [ ! -e "$folder/installed" ] || return 0
  if [ ! -e $keys ] || ! command -v apt-get >/dev/null; then
    echo "The hipRTC for gfx950 comes from Debian sid, which needs apt-get and $keys." >&2
    return 1
  fi
  echo "Unpacking Debian sid's hipRTC in $folder" >&2
  local apt=$folder/apt
  mkdir -p "$apt"/{lists,archives}/partial "$folder/lib"
  touch "$apt/status"
  echo "deb [signed-by=$keys] http://deb.debian.org/debian sid main" >"$apt/sources.list"
  local get=(apt-get -qq -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$apt/lists" -o "Dir::State::Status=$apt/status" -o "Dir::Cache=$apt"
    -o Debug::NoLocking=1)
  "${get[@]}" update >&2 && "${get[@]}" install --yes --download-only --no-install-recommends \
    libhiprtc6 libhiprtc-builtins6 libamd-comgr3 >&2 || return 1
  for package in "$apt"/archives/*.deb; do dpkg --extract "$package" "$folder" || return 1; done
  ln -sf ../usr/lib/x86_64-linux-gnu/libhiprtc.so.6 "$folder/lib/libhiprtc.so"
  (cd "$apt/archives" && echo lib{hiprtc6,amd-comgr,llvm}*.deb) >"$folder/installed"
  rm -r "$apt"
}

# AMD's builds of LLVM 22 (ROCm 7.2) and 23. The second asks for zlib and zstd under ROCm's names.
# It calls neither, so it gets libraries that only define their symbols.
prepare_amd_llvm() {
  local folder=$venv/amd-llvm name
  [ ! -e "$folder/installed" ] || return 0
  echo "Installing AMD's LLVM in $folder" >&2
  python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --upgrade \
    --python-version 3.11 --only-binary :all: --target "$folder" \
    rocm-llvm-python==7.2.2.562.46 rocm-bindings-compiler==10.0.0.0.1.2 >&2 || return 1
  local llvm=$folder/rocm/bindings/llvm
  echo "AMDROCM_SYSDEPS_1.0 { *; };" >"$folder/versions"
  for name in z zstd; do
    llvm-nm-22 --dynamic --undefined-only "$llvm/libLLVM.so" |
      sed -n 's/.* \(.*\)@AMDROCM_SYSDEPS.*/void \1(void) { __builtin_trap(); }/p' |
      clang-22 -x c - -shared -fPIC -nostdlib -fuse-ld=lld "-Wl,--version-script=$folder/versions" \
        -o "$llvm/librocm_sysdeps_$name.so.1" || return 1
  done
  touch "$folder/installed"
}

prepare_newer_compilers() {
  local status=0
  prepare_newer_hiprtc || status=1
  prepare_amd_llvm || status=1
  return $status
}

prepare_amd_tools() {
  local status=0
  prepare_llvm || status=1
  prepare_hiprtc || status=1
  return $status
}
