# Each target builds the environment in .conda first, if it is missing or out of date.
INSTALLER ?= $(shell command -v micromamba || command -v mamba || command -v conda)
BIN := $(CURDIR)/.conda/bin

.PHONY: demo test lint bench env

demo: env
	"$(BIN)/d2ext" demo --output output/demo

test: lint
	"$(BIN)/pytest"

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# Against the peers, on a quiet machine. Options: ROWS="nms score", DATA=folder, REPEATS=5.
bench: env .peers/.created
	"$(BIN)/python" -m benchmarks $(ROWS) \
	    $(if $(DATA),--data "$(DATA)") $(if $(REPEATS),--repeats $(REPEATS))

env: .conda/.installed

.conda/.created: environment.yml
	@test -n "$(INSTALLER)" || { \
	    echo "d2ext needs micromamba, mamba or conda on PATH, to get Detectron2 from conda-forge."; \
	    echo "Install one: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"; \
	    exit 1; }
	rm -rf .conda
	"$(INSTALLER)" env create --yes --quiet --prefix "$(CURDIR)/.conda" --file environment.yml
	touch $@

.conda/.installed: .conda/.created pyproject.toml setup.py
	"$(BIN)/python" -m pip install --quiet --no-build-isolation --root-user-action ignore --editable ".[train,dev]"
	touch $@

.peers/.created: benchmarks/peers.yml
	@test -n "$(INSTALLER)" || { echo "The peers need micromamba, mamba or conda on PATH."; exit 1; }
	rm -rf .peers
	"$(INSTALLER)" env create --yes --quiet --prefix "$(CURDIR)/.peers" --file $<
	touch $@
