# The public names. __init__.py reads this file at run time, and imports each name on first use.

from .classifiers.estimators import FisherClassifier as FisherClassifier
from .classifiers.estimators import GaussianClassifier as GaussianClassifier
from .classifiers.estimators import KernelClassifier as KernelClassifier
from .classifiers.estimators import NeighborsClassifier as NeighborsClassifier
from .classifiers.search import best_feature_sets as best_feature_sets
from .classifiers.search import score_feature_sets as score_feature_sets
from .config import config_context as config_context
from .config import get_config as get_config
from .config import set_config as set_config
from .domains.edge_stages import edge_stages as edge_stages
from .domains.histograms import cooccurrence as cooccurrence
from .domains.histograms import histogram_statistics as histogram_statistics
from .domains.histograms import interdependence as interdependence
from .domains.histograms import sum_difference_histograms as sum_difference_histograms
from .domains.maps import FeatureMap as FeatureMap
from .domains.maps import texture_map as texture_map
from .domains.objects import RegionTable as RegionTable
from .domains.objects import region_features as region_features
from .domains.pixel_images import local_binary_pattern as local_binary_pattern
from .domains.pixel_images import normalize_locally as normalize_locally
from .domains.pixel_images import quantize as quantize
from .domains.pixel_images import sum_difference_images as sum_difference_images
from .domains.tiles import FeatureTable as FeatureTable
from .domains.tiles import tile_features as tile_features
from .errors import BackendError as BackendError
from .errors import GputexError as GputexError
from .errors import GputexWarning as GputexWarning
from .errors import InputError as InputError
from .errors import RemoteError as RemoteError
from .families import EdgeCooccurrence as EdgeCooccurrence
from .families import EdgeOrientation as EdgeOrientation
from .families import EdgeSeparation as EdgeSeparation
from .families import Haralick as Haralick
from .families import Laws as Laws
from .families import LocalBinaryPattern as LocalBinaryPattern
from .families import PairCounts as PairCounts
from .families import Quantiles as Quantiles
from .families import RegionCovariance as RegionCovariance
from .families import StructureTensor as StructureTensor
from .models.anomaly import TextureAnomalyDetector as TextureAnomalyDetector
from .models.estimators import HistogramClassifier as HistogramClassifier
from .models.estimators import TextureClassifier as TextureClassifier
from .models.estimators import load_model as load_model
from .models.transformer import TextureFeatures as TextureFeatures

__version__: str
