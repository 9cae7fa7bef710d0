"""The module that `engine.launcher` starts on every rank. Launch scripts name it, so its path is fixed."""

from fp8gate.stages.training.engines.rank_process import serve

if __name__ == "__main__":
    serve()
