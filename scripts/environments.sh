# shellcheck shell=bash
# Sourced by the other scripts. Makes virtual environments under .venvs/ and keeps them current.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
envs=$root/.venvs

# Prints the path of every supported Python that can be found, the default one first.
list_pythons() {
  local candidate
  for candidate in ${PYTHON:-} python3 python3.{11,12,13} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python; do
    "$candidate" -c 'import sys; (3, 11) <= sys.version_info < (3, 14) and print(sys.executable)' 2>/dev/null || true
  done
}

default_python() {
  list_pythons | sed -n 1p
}

newest_python() {
  local python
  list_pythons | while read -r python; do
    echo "$("$python" -c 'import sys; print(sys.version_info[1])') $python"
  done | sort -sn | tail -n 1 | cut -d ' ' -f 2-
}

# ensure_env NAME PYTHON_FINDER INSTALLER: runs INSTALLER, with the environment's folder as its
# argument, unless that was done since the dependencies, the C++ or the installer last changed.
ensure_env() {
  local env=$envs/$1 finder=$2 installer=$3 stamp python
  stamp=$({ echo "$root"; declare -f "$installer"; } | cksum)
  if [[ $(declare -f "$installer") == *install_engine* ]]; then
    stamp+=$(cat "$root/pyproject.toml" "$root"/pallas_kernels/cpu/src/* | cksum)
  fi
  [[ -f $env/stamp && $(<"$env/stamp") == "$stamp" ]] && return
  echo "Setting up .venvs/$1 ..." >&2
  if ! "$env/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$($finder)
    [[ -n $python ]] || { echo "jax-engine needs Python 3.11 to 3.13; PYTHON can name one." >&2; exit 1; }
    "$python" -m venv --clear "$env"
  fi
  pip_install "$env" 'pip>=25.1' # For dependency groups.
  "$installer" "$env" >&2
  echo "$stamp" >"$env/stamp"
}

pip_install() {
  local env=$1
  shift
  # Twice quiet: errors are shown, and the build tools' warnings are not.
  (cd "$root" && "$env/bin/python" -m pip install --quiet --quiet "$@" >&2 </dev/null)
}

# install_engine ENV EXTRAS [PIP ARGUMENTS...]
install_engine() {
  local env=$1 extras=$2
  shift 2
  # The C++ build may fail without failing the install, and an old library must not hide that.
  rm -f "$root/pallas_kernels/cpu/_kernels$("$env/bin/python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')"
  pip_install "$env" --editable ".${extras:+[$extras]}" "$@"
}

install_for_running() {
  install_engine "$1" "${JAX_ENGINE_EXTRAS:-}"
}
