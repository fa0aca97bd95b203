PYTHON ?= python3
VENV ?= .venv
ARGS ?= env=CartPole-v1
TESTS := test test-extras test-processes test-learning test-cuda test-slurm

.PHONY: run $(TESTS)

run:
	@$(PYTHON) scripts/make.py --venv "$(VENV)" run $(ARGS)

$(TESTS):
	@$(PYTHON) scripts/make.py --venv "$(VENV)" $@
