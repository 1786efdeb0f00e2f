"""Run `gputex classify` with prediction replaced by constants, for `commands.py --host-only`.

    python bench/host_only.py classify MODEL INPUT -o OUTPUT

The last line of standard output has the peak resident memory in MB (on Linux) and the CPU time in
seconds of the command, without its children.
"""

import resource
import sys
import time


def main():
    # Spawned decode processes import this module, and must not load these packages.
    import numpy as np

    import gputex.cli
    from gputex.models.model import Model

    call_count = 0

    def predict_constants(model, tiles):
        nonlocal call_count
        call_count += 1
        probabilities = np.zeros((tiles.item_count, len(model.classifier.classes_)), np.float32)
        probabilities[:, 0] = 1
        return np.zeros(tiles.item_count, np.int64), probabilities

    def predict_constants_with_novelty(model, tiles):
        return *predict_constants(model, tiles), np.zeros(tiles.item_count, np.float32)

    Model.predict_with_probabilities = predict_constants
    Model.predict_with_novelty = predict_constants_with_novelty
    start = time.process_time()  # the variance of the imports would only add noise
    try:
        gputex.cli.main()
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    if not call_count:
        sys.exit("The command did not call a patched prediction method of Model.")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, time.process_time() - start)


if __name__ == "__main__":
    main()
