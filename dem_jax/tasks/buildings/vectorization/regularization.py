"""Simplifies a traced outline, and makes its nearly perpendicular walls orthogonal.

Lengths in this module are in units of the simplification tolerance, and points and directions are complex numbers.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np
import shapely
from shapely import affinity

_TOLERANCE = 1.0
_MAX_SNAP_ANGLE = math.radians(22)  # A wall within this angle of the building's axes is aligned with them.
_MIN_OBLIQUE_LENGTH = 5.0  # A shorter wall off the axes is a corner that the network rounded.
_MIN_WALL_OFFSET = 1.0  # Parallel walls with a smaller offset are merged.
_MIN_HOLE_AREA = 12.0
_MIN_IOU = 0.75  # An orthogonal polygon is rejected if its IoU with the traced outline does not exceed this.


class _Wall(NamedTuple):
    center: complex
    direction: complex
    length: float
    end: complex


def _fit_walls(ring: np.ndarray) -> list[_Wall]:
    """Split a closed `ring` [N, 2] at its Douglas-Peucker vertices, and fit a line to each section."""
    points = ring[:-1] @ (1, 1j)
    # Simplification always keeps the first point, so the ring is rotated to start at a corner.
    start = np.abs(points - points.mean()).argmax()
    points = np.concatenate([points[start:], points[: start + 1]])
    indexed_line = shapely.linestrings(points.real, points.imag, np.arange(len(points)))
    simplified_line = shapely.simplify(indexed_line, _TOLERANCE, preserve_topology=False)
    corner_indices = shapely.get_coordinates(simplified_line, include_z=True)[:, 2].astype(int)

    segments = np.diff(points)
    midpoints = points[:-1] + segments / 2
    weights = np.abs(segments)
    segment_moments = [weights, weights * midpoints, weights * (midpoints**2 + segments**2 / 12)]
    moments = np.add.reduceat(segment_moments, corner_indices[:-1], 1)
    centers = moments[1] / moments[0]
    directions = np.exp(0.5j * np.angle(moments[2] / moments[0] - centers**2))
    chords = np.diff(points[corner_indices])
    directions *= np.where((directions * chords.conj()).real < 0, -1, 1)
    ends = points[corner_indices[1:]]
    return list(map(_Wall, centers.tolist(), directions.tolist(), np.abs(chords).tolist(), ends.tolist()))


def _find_dominant_axis(walls: list[_Wall]) -> complex:
    """Return the unit direction to which the longest walls are parallel or perpendicular."""
    # The fourth power maps directions that differ by a right angle to the same value.
    total = sum(wall.length**2 * wall.direction**4 for wall in walls)
    inliers = [wall for wall in walls if (wall.direction**4 * total.conjugate()).real > 0]
    inlier_total = sum(wall.length**2 * wall.direction**4 for wall in inliers)
    return complex(inlier_total / abs(inlier_total)) ** 0.25 if inlier_total else 1


def _snap_walls(walls: list[_Wall], axis: complex) -> list[_Wall]:
    """Align walls with `axis` or its perpendicular where they are close to it, and drop short oblique walls."""
    snapped_walls: list[_Wall] = []
    for wall in walls:
        quadrant, remainder = divmod(cmath.phase(wall.direction / axis) + math.pi / 4, math.pi / 2)
        angle = abs(remainder - math.pi / 4)
        # A long wall is rotated only if each of its ends moves by less than 1.75 tolerances.
        if angle < _MAX_SNAP_ANGLE and wall.length * math.sin(angle) < 3.5 * _TOLERANCE:
            snapped_walls.append(wall._replace(direction=axis * 1j ** (int(quadrant) % 4)))
        elif wall.length >= _MIN_OBLIQUE_LENGTH:
            snapped_walls.append(wall)
        elif snapped_walls:
            snapped_walls[-1] = snapped_walls[-1]._replace(end=wall.center)
    return snapped_walls


def _are_collinear(first: _Wall, second: _Wall) -> bool:
    is_parallel = abs(first.direction - second.direction) < 1e-6
    return is_parallel and abs(((second.center - first.center) / first.direction).imag) < _MIN_WALL_OFFSET


def _merge_walls(first: _Wall, second: _Wall) -> _Wall:
    length = first.length + second.length
    center = (first.center * first.length + second.center * second.length) / length
    return _Wall(center, first.direction, length, second.end)


def _merge_collinear_walls(walls: list[_Wall]) -> list[_Wall]:
    merged_walls: list[_Wall] = []
    for wall in walls:
        if merged_walls and _are_collinear(merged_walls[-1], wall):
            merged_walls[-1] = _merge_walls(merged_walls[-1], wall)
        else:
            merged_walls.append(wall)
    if len(merged_walls) > 1 and _are_collinear(merged_walls[-1], merged_walls[0]):
        last_wall = merged_walls.pop()
        merged_walls[0] = _merge_walls(last_wall, merged_walls[0])
    return merged_walls


def _intersect_walls(first: _Wall, second: _Wall) -> complex | None:
    """Return the intersection of the two lines, or None if they are nearly parallel."""
    sine = (first.direction / second.direction).imag
    if abs(sine) > 0.1:
        return first.center + first.direction * ((second.center - first.center) / second.direction).imag / sine
    return None


def _project_onto_wall(point: complex, wall: _Wall) -> complex:
    return wall.center + wall.direction * ((point - wall.center) / wall.direction).real


def _compute_corners(walls: list[_Wall]) -> np.ndarray:
    """Return the vertices [N, 2] of a ring. Consecutive walls that do not intersect nearby get a connecting edge."""
    walls = _merge_collinear_walls(walls)
    points = []
    for wall, next_wall in zip(walls, walls[1:] + walls[:1], strict=True):
        intersection = _intersect_walls(wall, next_wall)
        if intersection is not None and abs(intersection - wall.end) < _MIN_OBLIQUE_LENGTH:
            points.append(intersection)
        else:
            points += [_project_onto_wall(wall.end, wall), _project_onto_wall(wall.end, next_wall)]
    return np.array(points, complex).view(float).reshape(-1, 2)


def _exceeds_min_iou(polygon: shapely.Polygon, traced: shapely.Polygon) -> bool:
    intersection = shapely.intersection(polygon, traced).area
    return intersection > _MIN_IOU * (polygon.area + traced.area - intersection)


def _orthogonalize_polygon(traced: shapely.Polygon) -> shapely.Polygon:
    """Return the first that fits `traced`: an orthogonal polygon, a rotated rectangle, or a simplified polygon."""
    shell, *holes = shapely.get_rings(traced)
    holes = [hole for hole in holes if shapely.Polygon(hole).area >= _MIN_HOLE_AREA]
    traced = shapely.Polygon(shell, holes)
    ring_walls = [_fit_walls(shapely.get_coordinates(ring)) for ring in (shell, *holes)]
    axis = _find_dominant_axis(ring_walls[0])
    ring_corners = [_compute_corners(_snap_walls(walls, axis)) for walls in ring_walls]
    if min(map(len, ring_corners)) >= 4:
        orthogonal = repair_polygon(shapely.Polygon(ring_corners[0], ring_corners[1:]))
        if _exceeds_min_iou(orthogonal, traced):
            return orthogonal
    rectangle = shapely.oriented_envelope(traced)
    if not holes and traced.area > 0.65 * rectangle.area:
        factor = math.sqrt(traced.area / rectangle.area)
        return affinity.scale(rectangle, factor, factor)
    return shapely.simplify(traced, _TOLERANCE)


def repair_polygon(polygon: shapely.Polygon) -> shapely.Polygon:
    """Return `polygon`, or its largest valid part if it self-intersects, which rounding alone can cause."""
    if polygon.is_valid:
        return polygon
    parts = shapely.get_parts(shapely.make_valid(polygon, method="structure", keep_collapsed=False))
    return max(parts, key=shapely.area, default=shapely.Polygon())


def regularize_polygon(traced: shapely.Polygon, simplification_tolerance: float) -> shapely.Polygon:
    """Remove the detail of `traced` that is smaller than `simplification_tolerance`, which is in the same unit.

    Returns:
        A valid polygon with few vertices, which keeps the courtyards of `traced`.
    """
    normalized = shapely.transform(traced, lambda xy: xy / simplification_tolerance)
    orthogonal = _orthogonalize_polygon(normalized)
    return repair_polygon(shapely.transform(orthogonal, lambda xy: xy * simplification_tolerance))
