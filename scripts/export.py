"""Write a run's policy as ONNX: python scripts/export.py RUN --output policy.onnx"""

from per_dqn.cli.export import main

if __name__ == "__main__":
    main()
