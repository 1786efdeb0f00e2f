"""Statistics of 3 x 3 filter responses on a Gaussian pyramid. pyramid_config.py has the constants.

Planes have 256 levels (`scale` is 256). Each channel group of each tile is processed separately:

1. A pixel is valid if it is valid in every channel of the group. The tile is cropped to the
   bounding box of the valid pixels, so pixel (0, 0) is in the first valid row and column.
2. A group of k channels has k components: the mean of the channels, then channel 0 minus channel
   1, then channel 1 minus channel 2. They are level 0 of the pyramid.
3. Pixel (y, x) of the next level exists and is valid if pixel (2y, 2x) does and is. Its value is
   the weighted mean of the valid pixels among the 5 x 5 around (2y, 2x), with the weights
   ``outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])``. Pixels outside the level are invalid.
4. A neighborhood is a 3 x 3 block of valid pixels, indexed by its top left pixel::

       nw n ne      gx = (3 * (ne - nw + se - sw) + 10 * (e - w)) / 32
       w  c  e      gy = (3 * (nw - sw + ne - se) + 10 * (n - s)) / 32
       sw s se      energy = gx**2 + gy**2 + ENERGY_OFFSET

Every feature of a level without a neighborhood is NaN. All other features are finite.
"""

from typing import Protocol

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.protocols.pyramid_config import ChannelLayout


class PyramidKernels(Protocol):
    def compute_covariance_features(
        self, planes: QuantizedPlanes, layout: ChannelLayout, pyramid_levels: int
    ) -> Array:
        """Return (tiles, groups, pyramid_levels, count_covariance_features(k)) float32 features.

        With ``laplacian = n + s + e + w - 4 * c``, a neighborhood has five responses per
        component. Response r of component j has the index ``5 * j + r``::

            0  c
            1  energy ** 0.25
            2  laplacian / sqrt(abs(laplacian) + LAPLACIAN_OFFSET)
            3  ((e + w - n - s)**2 + (nw + se - ne - sw)**2 / 4 + ENERGY_OFFSET) ** 0.25
            4  sqrt(abs(laplacian) + LAPLACIAN_OFFSET)

        Means and covariances are over the neighborhoods, divided by their count, and
        ``std[i] = sqrt(covariance[i, i] + VARIANCE_OFFSET)``. The correlation matrix has 1 on its
        diagonal and ``CORRELATION_SCALE * covariance[i, j] / (std[i] * std[j])`` elsewhere. The
        features are, in order:

        - ``log(mean + MEAN_OFFSET)`` of responses 1 and 3 of each component;
        - ``log(std)`` of each response;
        - the lower triangle of the correlation matrix's Cholesky factor, row by row from row 1,
          with the logarithm of each diagonal element.

        Sums of products in float32 require responses that are centered near their means.
        """

    def compute_tensor_features(
        self, planes: QuantizedPlanes, layout: ChannelLayout, pyramid_levels: int
    ) -> Array:
        """Return (tiles, groups, pyramid_levels, k, TENSOR_FEATURE_COUNT) float32 features.

        In each component, a neighborhood has ``z = (gx + 1j * gy)**2``, and neighborhood (y, x)
        belongs to the cell (y // CELL_SIZE, x // CELL_SIZE). A window is any block of 2 x 2 cells
        that contains a neighborhood, including blocks that start at cell -1, so each neighborhood
        is in four windows. With means over the `count` neighborhoods of a window::

            window_energy = mean(energy) + WINDOW_ENERGY_OFFSET
            coherence = abs(mean(z)) / window_energy

        With sums over all neighborhoods, the harmonic of order 2m for a weight is
        ``sum(weight * (z / energy)**m) / sum(weight)``. The features are:

        - 0, 1: the mean and standard deviation of coherence, weighted by count;
        - 2: the mean of coherence, weighted by ``count * window_energy``;
        - 3: the standard deviation of ``log(window_energy)``, weighted by count;
        - 4, 5: ``sqrt(abs(harmonic) + HARMONIC_OFFSET)`` of orders 2 and 4, for the weight
          ``sqrt(energy)``;
        - 6, 7: the same for the weight ``energy``;
        - 8 to 11: the real and imaginary parts of order 2, then of order 4, for the weight
          ``sqrt(energy)``.

        The standard deviations can be 0, so their sums over windows require float64 or centering.
        """
