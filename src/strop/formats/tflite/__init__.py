"""TFLite and Circle files."""

from strop.formats.tflite import operators
from strop.formats.tflite.operators.user_defined import custom_operator
from strop.formats.tflite.reader import read
from strop.formats.tflite.writer import write
