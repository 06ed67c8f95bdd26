"""Train the fast recipe on synthetic scenes from their tags alone, then detect in unseen ones."""

import argparse
import tempfile
from pathlib import Path

from mmllocnet import Detector, load_config, train
from mmllocnet.apis import cli
from mmllocnet.apis.batch import DRAWINGS_DIRECTORY, detect_to_directory, list_input_files
from mmllocnet.datasets.scenes import make_scenes
from mmllocnet.utils.output_directory import OutputDirectory
from mmllocnet.utils.walk import walk_files

CONFIG = Path(__file__).parents[1] / 'configs/ml_locnet/ml-locnet_dinov2-s_custom.py'
# Three easy classes need half the usual schedule.
OPTIONS = {'train_dataloader.sampler.min_samples': 300}
MODEL_NAME = 'run/model.pth'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/demo'))
    work_dir = parser.parse_args().work_dir
    scene_directory, run_directory = work_dir / 'scenes', work_dir / 'run'
    detection_directory, model_path = work_dir / 'detections', work_dir / MODEL_NAME

    scene_files = generate_scene_files()
    with OutputDirectory(work_dir, 'demo') as output:
        # Training replaces the run directory, which must be empty or from an earlier demo.
        foreign_paths = () if output.previous_files else walk_files(run_directory)
        foreign_names = [path.relative_to(work_dir).as_posix() for path in foreign_paths]
        output.reserve_names(dict.fromkeys([*scene_files, MODEL_NAME, *foreign_names]))
        for name, content in scene_files.items():
            output.write_file(name, content)
        try:
            cfg = load_config(CONFIG, scene_directory, run_directory, OPTIONS)
            metrics = train(cfg, overwrite=True)
        finally:
            if model_path.exists():
                output.record_file(MODEL_NAME, model_path.read_bytes())
    image_root, image_paths = list_input_files([scene_directory / 'val'])
    detect_to_directory(Detector(model_path), image_root, image_paths, detection_directory)

    *_, last_stage = metrics['stages'].values()
    print('\nThe scenes are synthetic: cut-outs of public-domain images, pasted on textures.')
    print(f'CorLoc on the training scenes: {last_stage["CorLoc"]:.1f}')
    print(f'mAP on unseen scenes:          {metrics["test"]["voc/mAP"]:.1f}')
    print(f'Detections in unseen scenes:   {detection_directory / DRAWINGS_DIRECTORY}')
    print(f'Report:                        {run_directory / "report.html"}')


def generate_scene_files() -> dict[str, bytes]:
    """Return the content of the dataset's files, by path relative to the work directory."""
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        make_scenes(root / 'scenes', 'train', 90, seed=0)
        make_scenes(root / 'scenes', 'val', 24, seed=1)
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in walk_files(root)}


if __name__ == '__main__':
    cli.run(main)
