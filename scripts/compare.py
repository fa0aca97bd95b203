"""Does PER help? python scripts/compare.py env=CartPole-v1 replay=uniform,smoothed"""

from per_dqn.cli.compare import main

if __name__ == "__main__":
    main()
