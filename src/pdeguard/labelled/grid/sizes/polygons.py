"""Geometry of cells whose positions are vectors along a last axis: unit vectors on a sphere, or (x, y, 0)."""

import numpy as np

_JUMP = 3  # a step this many times the one on the other side crosses a seam or leads to a false position


def on_sphere(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Unit vectors for positions in degrees. A latitude beyond a pole is no position."""
    φ, λ = np.deg2rad(latitude, dtype=np.float64), np.deg2rad(longitude, dtype=np.float64)
    φ = np.where(np.abs(latitude) < 90.01, φ, np.nan)
    return np.stack([np.cos(φ) * np.cos(λ), np.cos(φ) * np.sin(λ), np.sin(φ)], -1)


def on_plane(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Vectors for positions in a plane."""
    return np.stack([x, y, np.zeros_like(x)], -1, dtype=np.float64)


def polygon_areas(corners: np.ndarray, *, sphere: bool) -> np.ndarray:
    """Areas from corners (..., corners, 3) in either direction. NaN pads a cell that has fewer corners.

    A cell is a fan of triangles a, b, c. On the unit sphere each has the area E of Van Oosterom and Strackee,
    tan(E / 2) = a · (b × c) / (1 + a·b + b·c + c·a).
    """
    a, area = corners[..., 0, :], np.zeros(corners.shape[:-2])
    for k in range(1, corners.shape[-2] - 1):
        b, c = corners[..., k, :], corners[..., k + 1, :]
        normal = np.cross(b - a, c - a)
        if sphere:
            triangle = 2 * np.arctan2(_dot(a, normal), 1 + _dot(a, b) + _dot(b, c) + _dot(c, a))
        else:
            triangle = normal[..., 2] / 2
        area += np.nan_to_num(triangle)
    return np.abs(area)


def holds_centre(corners: np.ndarray, centres: np.ndarray, *, sphere: bool) -> np.ndarray:
    """Whether each centre lies on the same side of all the edges of its cell, or on one of them."""
    spokes = np.where(np.isnan(corners), corners[..., :1, :], corners) - centres[..., None, :]
    up = centres[..., None, :] if sphere else np.array([0.0, 0.0, 1.0])
    turns = _dot(np.cross(spokes, np.roll(spokes, -1, -2)), up)
    slack = 1e-6 * np.abs(turns).max(-1, keepdims=True)
    return (turns >= -slack).all(-1) | (turns <= slack).all(-1)


def is_lopsided(corners: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Whether a cell's farthest corner is several times as far from its centre as its nearest."""
    spokes = corners - centres[..., None, :]
    squares = _dot(spokes, spokes)
    return np.fmax.reduce(squares, -1) > _JUMP**2 * np.fmin.reduce(squares, -1)


def areas_from_centres(centres: np.ndarray) -> np.ndarray:
    """An estimate from centres (..., n, m, 3) alone: the parallelogram of the steps between neighbours.

    A step is the mean of those on either side, or the one that can be trusted. With neither, the area is NaN.
    """
    steps = []
    for axis in (-3, -2):
        ahead = np.diff(centres, axis=axis, append=np.nan)
        behind = np.roll(ahead, 1, axis)
        a, b = (np.sqrt(_dot(step, step))[..., None] for step in (ahead, behind))
        a, b = (np.where(length > 0, length, np.inf) for length in (a, b))
        step = np.where(a > _JUMP * b, behind, np.where(b > _JUMP * a, ahead, (ahead + behind) / 2))
        steps.append(np.where(np.isinf(np.minimum(a, b)), np.nan, step))
    return np.linalg.norm(np.cross(steps[0], steps[1]), axis=-1)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...k,...k->...", a, b)
