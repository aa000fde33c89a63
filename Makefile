PYTHON ?= python3
RELEASED := 54a2475
UV := .tools/bin/uv
export PATH := $(PATH):$(CURDIR)/.tools/redis/bin

.PHONY: demo test lint bench stress service redis

# For a real model: make demo ARGS="--model gpt-4o-mini"
demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py $(ARGS)

test: .venv/ready redis
	.venv/bin/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict src
	.venv/bin/lint-imports --no-cache --no-logo
	.venv/bin/python scripts/check_api.py $(RELEASED)

bench: .venv/ready redis
	.venv/bin/python -m benchmarks.checks
	.venv/bin/python -m benchmarks.imports
	.venv/bin/python -m benchmarks.supervision
	.venv/bin/python -m benchmarks.verdicts
	.venv/bin/python -m benchmarks.loops
	.venv/bin/python -m benchmarks.streams
	.venv/bin/python -m benchmarks.frameworks
	.venv/bin/python -m benchmarks.http_calls
	.venv/bin/python -m benchmarks.against_release $(RELEASED)
	.venv/bin/python -m benchmarks.redis_budgets
	.venv/bin/python -m benchmarks.hard_caps

stress: .venv/ready
	STOPWHEN_STRESS_ENDINGS=10000 .venv/bin/python -m pytest tests/integrations/autogen/test_stress.py

service: .venv/ready redis
	.venv/bin/python examples/service/serve.py $(ARGS)

redis: | $(UV)
	@sh scripts/get-redis.sh .tools/redis

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv

.venv/ready: GROUP = dev
.venv-demo/ready: GROUP = demo
%/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .tools/bin/python $*
	$(UV) pip install --quiet --python $* --editable . --group $(GROUP)
	touch $@
