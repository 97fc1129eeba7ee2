# The steps of .ci/run. Each starts in the root of the checkout.

ROOT=$PWD
VENV=${CI_VENV:-$ROOT/.venv}
WARNINGS=(-Wall -Wextra -Werror)

# The requirements that pyproject.toml lists for these extras, one on each line.
requirements() {
  python3 -c 'import sys, tomllib
extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]
print(*(line for name in sys.argv[1:] for line in extras[name]), sep="\n")' "$@"
}

# sample VENV K/N [pytest arguments]: runs the Kth of every N tests, the exhaustive ones included.
sample() {
  PYTHONPATH=.ci "$1/bin/pytest" -q -p no:cacheprovider -m '' -p sample --sample "${@:2}"
}

# install NAME PYTHON [pip arguments]: fills a new environment, and runs the example elsewhere.
install() {
  local venv=$CI_WORK/$1
  "$2" -m venv "$venv"
  requirements examples >"$venv/examples.txt"
  "$venv/bin/pip" install -q --no-compile -r "$venv/examples.txt" "${@:3}"
  cp -r examples "$venv/examples"
  (cd "$venv" && bin/python examples/denoise.py --steps 5 --out denoised.png && test -s denoised.png)
}

python312() {
  local python
  for python in python3.12 "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.12*/bin/python; do
    if "$python" -c 'import ensurepip' 2>/dev/null; then echo "$python" && return; fi
  done
  micromamba create -q -y -p "$CI_WORK/python312" -c conda-forge python=3.12 >&2
  echo "$CI_WORK/python312/bin/python"
}

# cubins VENV: compiles for GPUs with that environment's JAX, and ptxas from NVIDIA's wheel.
cubins() {
  local folder=$CI_WORK/cuda-$$ version
  version=$("$1/bin/python" -c 'import jax; print(jax.__version__)')
  "$1/bin/pip" install -q --target "$folder" "jax-cuda13-plugin==$version" nvidia-cuda-nvcc
  JAXKERN_TEST_CUDA_PLUGIN=$folder sample "$1" 1/1 tests/cubin_test.py
  rm -rf "$folder"
}

# The compiler's options for the runtime's third-party headers, one on each line.
headers() {
  "$VENV/bin/python" -c 'import sysconfig, jax.ffi, pybind11
for path in sysconfig.get_path("include"), jax.ffi.include_dir(), pybind11.get_include():
    print("-isystem", path, sep="\n")'
}

system() {
  local cross=g++-aarch64-linux-gnu
  if [[ $(uname -m) == aarch64 ]]; then cross=g++-x86-64-linux-gnu; fi
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
    clang qemu-user "$cross"
}

readme() {
  python3 -m venv .venv && .venv/bin/pip install ".[test]" && .venv/bin/pytest -n auto
}

# All the exhaustive tests would take 20 minutes. A commit must give the same result each time.
exhaustive() {
  # Scratch memory is never zero, so a kernel that reads it before writing gives a wrong number.
  export MALLOC_PERTURB_=128
  sample "$VENV" 1/1 -n auto -m 'slow and not exhaustive'
  sample "$VENV" 1/9 -n auto -m exhaustive
}

gpu() {
  JAXKERN_TEST_INTERPRET=1 sample "$VENV" 1/6 -m 'not exhaustive'
  cubins "$VENV"
}

libraries() {
  "$VENV/bin/pytest" -q -p no:cacheprovider -n auto -m '' tests/libraries tests/docs_test.py
}

tools() {
  requirements lint examples compiler libraries >"$CI_WORK/tools.txt"
  "$VENV/bin/pip" install -q --no-compile -r "$CI_WORK/tools.txt" build pybind11 'setuptools>=77'
  "$VENV/bin/python" -m build --sdist --no-isolation --outdir "$CI_WORK/dist" >/dev/null
}

lint() {
  "$VENV/bin/ruff" check . .ci
  "$VENV/bin/ruff" format --check . .ci
  "$VENV/bin/mypy"
  git ls-files -z '*.cc' '*.h' | xargs -0 "$VENV/bin/clang-format" --dry-run --Werror
  local includes
  mapfile -t includes < <(headers)
  g++ -std=c++17 -fsyntax-only "${WARNINGS[@]}" "${includes[@]}" csrc/runtime/*.cc
}

# One wheel, built against the oldest JAX, serves the later ones.
wheel() {
  local python venv=$CI_WORK/wheel
  python=$(python312)
  "$python" -m venv "$venv"
  JAXKERN_PREBUILD=native "$venv/bin/pip" wheel -q --no-deps -w "$CI_WORK/wheels" \
    "$CI_WORK"/dist/*.tar.gz
  local wheels=("$CI_WORK"/wheels/*.whl)
  install wheel "$python" "${wheels[0]}[test]" jax==0.11.2 jaxlib==0.11.2
  on_this_jax "$venv" 1/48
  "$venv/bin/pip" install -q --no-compile --upgrade jax jaxlib flax optax
  on_this_jax "$venv" 25/48
}

on_this_jax() {
  (cd "$1" && bin/python -m jaxkern)
  "$1/bin/python" tools/prebuild.py --check
  cubins "$1"
  sample "$@"
}

sdist() { JAXKERN_PREBUILD=none install sdist python3 "$CI_WORK"/dist/*.tar.gz; }

git_url() {
  local url
  url=$(python3 -c 'import pathlib; print(pathlib.Path.cwd().as_uri())')
  JAXKERN_PREBUILD=none install git_url python3 "git+$url"
}

# The narrower instruction sets, with both compilers, and no warning from generated code.
targets() {
  local files=(tests/{binary,broadcast,rows,loops,special,complex}_test.py) oldest= later=
  if [[ $(uname -m) == x86_64 ]]; then
    oldest=sse2
    if grep -qw avx2 /proc/cpuinfo; then later=avx2; fi
  fi
  JAXKERN_SIMD=$oldest CXX="g++ ${WARNINGS[*]}" sample "$VENV" 1/16 "${files[@]}"
  JAXKERN_SIMD=$later CXX="clang++ ${WARNINGS[*]}" sample "$VENV" 8/16 "${files[@]}"
}

compilers() {
  CXX=no-such-compiler JAXKERN_BACKEND=native "$VENV/bin/python" -P -c '
import jax, jaxkern
print(jax.grad(lambda x: jaxkern.softmax(x)[0])(jax.numpy.ones(2)))'
  # With no PATH, the only compiler is ziglang's.
  PATH=$CI_WORK/empty "$VENV/bin/python" -P -m jaxkern | tee "$CI_WORK/zig.txt"
  grep -q 'ziglang/zig' "$CI_WORK/zig.txt"
  "$VENV/bin/pytest" -q -p no:cacheprovider tests/cache_test.py -k ziglang
  PATH=$CI_WORK/empty sample "$VENV" 4/16 tests/{binary,rows,special}_test.py
}

# Nothing here can run what is built for macOS. Linux with no /proc takes the same paths.
macos() {
  local includes zig=("$VENV/bin/python" -m ziglang c++ -target aarch64-macos)
  mapfile -t includes < <(headers)
  ZIG_GLOBAL_CACHE_DIR=$CI_WORK/zig "${zig[@]}" -std=c++17 "${WARNINGS[@]}" "${includes[@]}" \
    -shared -undefined dynamic_lookup csrc/runtime/*.cc -o "$CI_WORK/_runtime.dylib"
  "$VENV/bin/pytest" -q -p no:cacheprovider -m '' tests/platform_test.py
}

examples() {
  mkdir -p "$CI_WORK/elsewhere"
  cp -r examples benchmarks "$CI_WORK/elsewhere"
  cd "$CI_WORK/elsewhere"
  "$VENV/bin/python" examples/denoise.py --steps 5 --out denoised.png
  "$VENV/bin/python" examples/kepler.py --steps 20 --out kepler.png
  "$VENV/bin/python" examples/forecast.py --steps 5 --out forecast.png
  "$VENV/bin/python" examples/epidemic.py --scenarios 64 --out epidemic.png
  "$VENV/bin/python" examples/swing_up.py --moves 3 --tries 64 --out swing_up.png
  "$VENV/bin/python" examples/tomography.py --steps 3 --out tomography.png
  "$VENV/bin/python" examples/recolour.py --samples 1000 --out recoloured.png
  "$VENV/bin/python" examples/gpt2.py --tokens 4 --steps 2
  "$VENV/bin/python" -m benchmarks --filter 'subtract float32 1024$' --runs 2 --out results
  "$VENV/bin/python" -m benchmarks.programs --filter '3 x 3 inverse' --first-calls --out results
  "$VENV/bin/python" -m benchmarks.corpus --filter 'atax' --forced
}

# In a copy, because it builds in place.
gpu_check() {
  mkdir -p "$CI_WORK/rehearsal"
  tar -xzf "$CI_WORK"/dist/*.tar.gz -C "$CI_WORK/rehearsal" --strip-components 1
  cp -r benchmarks tests tools "$CI_WORK/rehearsal"
  PYTHON=$VENV/bin/python "$CI_WORK/rehearsal/tools/gpu_check" --cpu
}

cpp() { .ci/cpp "$CI_WORK/cpp"; }

bazel() {
  local prefix=${CI_BAZEL:-$CI_WORK/bazel}
  if [[ ! -x $prefix/bin/bazel ]] &&
    ! micromamba create -q -y -p "$prefix" -c conda-forge bazel=7.7.1; then
    [[ $(uname -m) == aarch64 ]]
    echo "SKIPPED: no Bazel 7.7.1 could be installed for Arm"
    return
  fi
  # In batch mode there is no server to outlive the step.
  JAVA_HOME=$prefix/lib/jvm PATH=$VENV/bin:$PATH "$prefix/bin/bazel" --batch test //... \
    --test_tag_filters=quick --build_tests_only --jobs=1 --symlink_prefix=/ --noshow_progress
}
