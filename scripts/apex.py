"""One learner and many actors: torchrun --nproc-per-node 3 scripts/apex.py env=CartPole-v1"""

from per_dqn.cli.apex import main

if __name__ == "__main__":
    main()
