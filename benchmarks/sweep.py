"""Time the configs and the commands on small and large inputs. Run benchmarks.speed first."""

import shutil
from collections.abc import Iterator

from .groups import DIRECTORY, LARGE_SET, MODEL, SMALL_SET, Row, run_groups
from .harness import Job, alternate

# A config, and its numbers of proposals and classes.
STEPS = [
    ('wsddn/wsddn_vgg16_voc07.py', 200, 20),
    ('wsddn/wsddn_vgg16_voc07.py', 2000, 20),
    ('wsddn/wsddn_vgg16_voc07.py', 5000, 20),
    ('oicr/oicr_vgg16_voc07.py', 2000, 20),
    ('pcl/pcl_vgg16_voc07.py', 2000, 20),
    ('mist/mist_vgg16_voc07.py', 2000, 20),
    ('mist/mist_vgg16_voc07.py', 5000, 80),
    ('ml_locnet/ml-locnet_vgg16_voc07.py', 2000, 20),
    ('ml_locnet/ml-locnet_r50_voc07.py', 2000, 20),
]
CUSTOM = 'configs/ml_locnet/ml-locnet_dinov2-s_custom.py'
OUTPUT_DIRECTORY = DIRECTORY / 'sweep'


def time_steps() -> Iterator[Row]:
    for config, regions, classes in STEPS:
        job = 'network.config_step', DIRECTORY, config, regions, classes
        yield f'{config}, {regions} proposals, {classes} classes', *alternate(job, repeats=1)


def time_commands() -> Iterator[Row]:
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    large, crowd = OUTPUT_DIRECTORY / '12-megapixels', OUTPUT_DIRECTORY / '80-classes'
    alternate(('inputs.write_extremes', LARGE_SET, large, crowd), repeats=1, warm_up=0)

    def run_tool(name: str, *arguments: object) -> Job:
        return 'harness.python', (), f'tools/{name}.py', *arguments

    def detect(images: object, *options: str) -> Job:
        return run_tool('detect', MODEL, images, '--out', OUTPUT_DIRECTORY / 'detections', *options)

    boxes = MODEL.with_name('localizations.json')
    jobs = {
        'detect 50 images, with pictures': detect(SMALL_SET),
        'detect 50 images of 12 megapixels': detect(large, '--no-pictures'),
        'the same with pictures': detect(large),
        'detect 50 images with TTA': detect(SMALL_SET, '--no-pictures', '--tta'),
        'check 5,000 images of 80 classes': run_tool('check_data', CUSTOM, '--data-root', crowd),
        'check 50 images of 12 megapixels': run_tool('check_data', CUSTOM, '--data-root', large),
        "export 500 images' boxes": run_tool(
            'export', boxes, '--format', 'voc', '--out', OUTPUT_DIRECTORY / 'voc'
        ),
        'train on 500 cached images of 80 classes': run_tool(
            *('train', CUSTOM, '--data-root', crowd, '--work-dir', OUTPUT_DIRECTORY / 'run'),
            *('--cfg-options', 'train_dataloader.dataset.indices=500'),
        ),
    }
    for name, job in jobs.items():
        yield name, *alternate(job, repeats=1, warm_up=0)


if __name__ == '__main__':
    run_groups(__doc__, [time_steps, time_commands], write_inputs=False)
