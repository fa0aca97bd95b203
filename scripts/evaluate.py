"""Score or film a run's policy: python scripts/evaluate.py RUN --video out.mp4"""

from per_dqn.cli.evaluate import main

if __name__ == "__main__":
    main()
