"""Every backend against the eager fp32 reference, with the shipped weights."""

import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save
from scipy import ndimage

from daemon.demo.synthetic_studies import load_retina_image, paint_lesions
from monai_bundle.backends import openvino_cpu, openvino_graph
from monai_bundle.backends.factory import create_backend
from monai_bundle.backends.openvino_cpu import OpenVinoBackend
from monai_bundle.backends.torch_eager import TorchBackend
from monai_bundle.errors import BundleError, DeviceOutOfMemoryError
from monai_bundle.inference.segmenter import Segmenter
from monai_bundle.manifest import Bundle
from monai_bundle.networks import ensemble
from monai_bundle.networks.ensemble import PosteriorEnsemble
from monai_bundle.structures import ARTERY, CUP, DISC, LESIONS, MACULA, STRUCTURES, VEIN
from training.evaluation.metrics import compute_dice

PIXELS = paint_lesions(load_retina_image())
LESION_PATCH = PIXELS[500:756, 300:620].copy()


@pytest.fixture(scope="module")
def reference():
    return Segmenter(Bundle(), TorchBackend(Bundle())).segment_image(PIXELS)


def normalize_patch(branch_name, patch):
    return Bundle().branches[branch_name].view.normalize_image(patch, np.full(patch.shape[:2], 255, np.uint8))


def compute_stable_mask(segmentation, reference, structure):
    """Exclude the lesions whose peak is so near the region threshold that rounding retains or drops them whole."""
    if structure not in LESIONS:
        return segmentation.compute_mask(structure)
    candidates = replace(reference.predictions[structure], region_mask=None)
    label_map, areas, _ = candidates.regions
    peaks = ndimage.maximum(candidates.decision_map, label_map, range(len(areas))) / 255
    peak_threshold = Bundle().branches["lesions"].calibration[structure.label].region_peak_threshold
    is_borderline = (np.abs(peaks - peak_threshold) < 0.03)[label_map] & candidates.mask
    return segmentation.predictions[structure].mask & ~ndimage.binary_dilation(is_borderline, iterations=2)


def assert_matches_reference(segmentation, reference):
    assert max(compute_stable_mask(reference, reference, lesion).sum() for lesion in LESIONS) > 1000
    for structure in STRUCTURES:
        expected_mask = compute_stable_mask(reference, reference, structure)
        dice = compute_dice(compute_stable_mask(segmentation, reference, structure), expected_mask)
        assert dice > 0.98 or expected_mask.sum() < 1000, structure.label
        difference = segmentation.compute_probability(structure).astype(int) - reference.compute_probability(structure)
        assert np.abs(difference).mean() < 0.5
    assert segmentation.compute_group_uncertainty() == pytest.approx(reference.compute_group_uncertainty(), abs=0.01)


def test_default_backend_on_diseased_photograph_matches_eager_fp32(analyzer, reference):
    assert_matches_reference(analyzer.segmenter.segment_image(PIXELS), reference)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_backend_with_alternating_shapes_matches_eager_fp32(reference):
    segmenter = Segmenter(Bundle(), create_backend(Bundle(), "cuda"))
    # The graphs share a memory pool, so other shapes run both before and between the compared runs.
    for pixels in (PIXELS[200:], PIXELS, PIXELS[:, 300:], PIXELS):
        segmentation = segmenter.segment_image(pixels)
        if pixels is PIXELS:
            assert_matches_reference(segmentation, reference)


@pytest.mark.parametrize("branch_name", ["vessels", "lesions"])
def test_ensemble_in_dense_mode_matches_sparse_mode(branch_name):
    image = torch.from_numpy(normalize_patch(branch_name, LESION_PATCH)).permute(2, 0, 1)[None]
    calibration = torch.from_numpy(Bundle().branches[branch_name].build_calibration_table())
    model = PosteriorEnsemble.from_bundle(Bundle(), branch_name)
    for dense, sparse in zip(model(image, calibration, dense=True), model(image, calibration), strict=True):
        assert sparse.any()
        assert (dense != sparse).float().mean() < 1e-4


@pytest.mark.parametrize("branch_name", Bundle().branches)
def test_torch_backend_in_fp16_on_cpu_matches_fp32(branch_name):
    image = normalize_patch(branch_name, PIXELS[550:742:4, 120:312:4].copy())
    fp32_output = TorchBackend(Bundle()).run_branch(branch_name, image)
    fp16_output = TorchBackend(Bundle()).optimize_for_device("cpu").run_branch(branch_name, image)
    assert np.abs(fp32_output.probability.astype(int) - fp16_output.probability).max() <= 4


def test_torch_backend_with_folded_batch_norms_matches_unfolded():
    image = normalize_patch("lesions", LESION_PATCH[:96, :96])
    backend = TorchBackend(Bundle())
    expected = backend.run_branch("lesions", image)

    actual = backend.fold_batch_norms().run_branch("lesions", image)

    remaining_names = [
        name for name, module in backend.ensembles.named_modules() if isinstance(module, torch.nn.BatchNorm2d)
    ]
    assert {name.rpartition(".")[2] for name in remaining_names} == {"norm1", "norm"}
    np.testing.assert_allclose(actual.features, expected.features, atol=1e-3)
    assert (np.abs(actual.probability.astype(int) - expected.probability) > 1).mean() < 1e-3


def test_torch_backend_out_of_memory_raises_device_error():
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    backend = TorchBackend(Bundle())
    backend.ensembles["disc"].register_forward_pre_hook(raise_out_of_memory)
    with pytest.raises(DeviceOutOfMemoryError):
        backend.run_branch("disc", np.zeros((32, 32, 3), np.float32))


@pytest.mark.parametrize("branch_name", ["vessels", "lesions"])
def test_ensemble_with_sparse_sampling_matches_masks_of_full_sampling(branch_name, monkeypatch):
    image = normalize_patch(branch_name, LESION_PATCH)
    backend = TorchBackend(Bundle())
    sparse = backend.run_branch(branch_name, image)
    tolerance = 255 * ensemble.MIN_SAMPLED_PROBABILITY
    monkeypatch.setattr(ensemble, "MIN_SAMPLED_PROBABILITY", 0)
    full = backend.run_branch(branch_name, image)
    thresholds = 255 * Bundle().branches[branch_name].build_calibration_table()[2, :, None, None]
    assert np.array_equal(sparse.probability > thresholds, full.probability > thresholds)
    assert np.abs(sparse.probability.astype(int) - full.probability).max() < tolerance
    assert np.count_nonzero(sparse.aleatoric) < np.count_nonzero(full.aleatoric)


@pytest.mark.parametrize("backend_factory", [TorchBackend, lambda bundle: OpenVinoBackend(bundle, 1)])
@pytest.mark.parametrize(("source_branch", "byte_count"), [("disc", 5000), ("lesions", None)])
def test_backend_with_truncated_or_mismatched_weights_raises_bundle_error(
    backend_factory, source_branch, byte_count, tmp_path
):
    bundle = Bundle(tmp_path)
    shutil.copytree(Bundle().root / "models", tmp_path / "models")
    weights = save(Bundle().read_branch_weights(source_branch))[:byte_count]
    bundle.get_model_path("disc", "safetensors").write_bytes(weights)

    with pytest.raises(BundleError, match=r'"disc" model .* is damaged'):
        backend_factory(bundle).run_branch("disc", np.zeros((32, 32, 3), np.float32))


def test_prediction_head_on_neighbourhoods_matches_convolution():
    head = PosteriorEnsemble.from_bundle(Bundle(), "disc").heads[1]
    features = torch.randn(5, 24, 3, 3)
    for sparse, dense in zip(head.forward_neighbourhoods(features.flatten(2).mT), head(features), strict=True):
        torch.testing.assert_close(sparse, dense[..., 1, 1], atol=1e-4, rtol=0)


def test_segmentation_of_photograph_is_anatomically_consistent(reference):
    artery, vein, disc, cup, macula = map(reference.compute_mask, (ARTERY, VEIN, DISC, CUP, MACULA))
    assert (artery & vein).sum() < 0.02 * (artery | vein).sum()
    assert cup.any()
    assert not (cup & ~disc).any()
    assert macula.sum() == pytest.approx(np.pi * (2 * reference.disc.diameter) ** 2, rel=0.01)


def test_segmentation_of_photograph_has_nonzero_uncertainty(reference):
    prediction = reference.predictions[ARTERY]
    assert min(prediction.epistemic.max(), prediction.aleatoric.max()) > 5


def test_openvino_backend_after_other_shapes_returns_same_output(monkeypatch):
    monkeypatch.setattr(openvino_cpu, "MAX_COMPILED_MODELS", 2)
    backend = OpenVinoBackend(Bundle(), 1)
    image = np.random.default_rng(0).normal(size=(64, 64, 3)).astype(np.float32)

    first, _, cached, _, _, recompiled = (backend.run_branch("disc", image[:rows]) for rows in (32, 48, 32, 64, 48, 32))

    np.testing.assert_equal(cached, first)
    np.testing.assert_equal(recompiled, first)


def test_openvino_backend_with_late_concatenation_returns_same_output(monkeypatch):
    monkeypatch.setattr(openvino_cpu, "read_cached_model", lambda _: None)
    image = normalize_patch("lesions", LESION_PATCH)
    actual = OpenVinoBackend(Bundle(), 1).run_branch("lesions", image)

    monkeypatch.setattr(openvino_cpu, "write_cached_model", lambda *_: None)
    monkeypatch.setattr(openvino_graph, "_concatenate_after_reduction", lambda _: None)
    expected = OpenVinoBackend(Bundle(), 1).run_branch("lesions", image)

    assert expected.probability.max() > 200
    assert (np.abs(actual.probability.astype(int) - expected.probability) > 2).mean() < 1e-3


def test_openvino_backend_with_two_threads_loads_large_branches_once_in_background(monkeypatch, quick_bundle):
    loaded_branches = []
    load_model = openvino_cpu._load_model
    calling_thread = threading.current_thread()

    def record_loading(core, bundle, source, image_shape, **options):
        if source.name in ("vessels", "lesions"):
            loaded_branches.append((source.name, threading.current_thread() is not calling_thread))
        return load_model(core, bundle, source, image_shape, **options)

    monkeypatch.setattr(openvino_cpu, "_load_model", record_loading)
    bundle = Bundle(quick_bundle)

    Segmenter(bundle, OpenVinoBackend(bundle, 2)).segment_image(PIXELS[200:])

    assert loaded_branches == [("vessels", True), ("lesions", True)]


def test_openvino_backend_with_cached_model_returns_same_output_without_compiling(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = normalize_patch("lesions", LESION_PATCH)
    compiled_output = OpenVinoBackend(Bundle(), 1).run_branch("lesions", image)

    def raise_compilation_error(*_, **__):
        raise AssertionError("compiled")

    monkeypatch.setattr(openvino_cpu, "build_graph", raise_compilation_error)
    np.testing.assert_equal(OpenVinoBackend(Bundle(), 1).run_branch("lesions", image), compiled_output)

    recalibrated_bundle = Bundle()
    calibration = recalibrated_bundle.branches["lesions"].calibration
    calibration["haemorrhage"] = calibration["haemorrhage"].model_copy(update={"bias": 3})
    with pytest.raises(AssertionError, match="compiled"):
        OpenVinoBackend(recalibrated_bundle, 1).run_branch("lesions", image)
