PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint docs peers bench gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[ctranslate2,datasets,deepspeed,gguf,onnx,quantize,tensorboard,wandb,dev]'
	touch $@

demo: install
	$(BIN)/stillhouse demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build

peers: install
	$(BIN)/pip install --quiet -c constraints.txt -e '.[benchmark]'
	if command -v nvidia-smi; then $(BIN)/pip install --quiet liger-kernel; fi

bench: peers
	$(BIN)/python -m benchmarks.speed $(if $(DATA),--data $(DATA))

gpu: peers
	$(BIN)/python -m benchmarks.gpu
