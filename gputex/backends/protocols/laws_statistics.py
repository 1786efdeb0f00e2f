"""Laws' statistics, as both backends index them."""

from enum import IntEnum


class LawsStatistic(IntEnum):
    """The index of each statistic. The public name of a member is its name in lowercase."""

    MEAN = 0
    STD = 1
    SKEWNESS = 2
    KURTOSIS = 3
    MEAN_ABS = 4


LAWS_STATISTIC_COUNT = len(LawsStatistic)
