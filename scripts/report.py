"""Show what a run's buffer replayed: python scripts/report.py RUN"""

from per_dqn.cli.report import main

if __name__ == "__main__":
    main()
