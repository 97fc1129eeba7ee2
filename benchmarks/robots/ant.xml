<mujoco model="ant">
  <option timestep="0.01" iterations="4" ls_iterations="4"/>
  <default>
    <joint armature="0.8" damping="1"/>
    <geom type="capsule" size="0.07" density="20" contype="0" conaffinity="0"/>
    <motor gear="100" ctrlrange="-1 1"/>
    <default class="foot">
      <geom type="sphere" size="0.08" contype="1"/>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="30 30 0.1" conaffinity="1"/>
    <body name="trunk" pos="0 0 0.52">
      <freejoint/>
      <geom type="sphere" size="0.24"/>
      <body name="front_left" euler="0 0 45">
        <geom fromto="0 0 0 0.3 0 0"/>
        <body pos="0.3 0 0">
          <joint name="front_left_hip" axis="0 0 1" range="-35 35"/>
          <geom fromto="0 0 0 0.28 0 0"/>
          <body pos="0.28 0 0">
            <joint name="front_left_knee" axis="0 1 0" range="-25 25"/>
            <geom fromto="0 0 0 0.35 0 -0.44"/>
            <geom class="foot" pos="0.35 0 -0.44"/>
          </body>
        </body>
      </body>
      <body name="back_left" euler="0 0 135">
        <geom fromto="0 0 0 0.3 0 0"/>
        <body pos="0.3 0 0">
          <joint name="back_left_hip" axis="0 0 1" range="-35 35"/>
          <geom fromto="0 0 0 0.28 0 0"/>
          <body pos="0.28 0 0">
            <joint name="back_left_knee" axis="0 1 0" range="-25 25"/>
            <geom fromto="0 0 0 0.35 0 -0.44"/>
            <geom class="foot" pos="0.35 0 -0.44"/>
          </body>
        </body>
      </body>
      <body name="back_right" euler="0 0 225">
        <geom fromto="0 0 0 0.3 0 0"/>
        <body pos="0.3 0 0">
          <joint name="back_right_hip" axis="0 0 1" range="-35 35"/>
          <geom fromto="0 0 0 0.28 0 0"/>
          <body pos="0.28 0 0">
            <joint name="back_right_knee" axis="0 1 0" range="-25 25"/>
            <geom fromto="0 0 0 0.35 0 -0.44"/>
            <geom class="foot" pos="0.35 0 -0.44"/>
          </body>
        </body>
      </body>
      <body name="front_right" euler="0 0 315">
        <geom fromto="0 0 0 0.3 0 0"/>
        <body pos="0.3 0 0">
          <joint name="front_right_hip" axis="0 0 1" range="-35 35"/>
          <geom fromto="0 0 0 0.28 0 0"/>
          <body pos="0.28 0 0">
            <joint name="front_right_knee" axis="0 1 0" range="-25 25"/>
            <geom fromto="0 0 0 0.35 0 -0.44"/>
            <geom class="foot" pos="0.35 0 -0.44"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="front_left_hip"/>
    <motor joint="front_left_knee"/>
    <motor joint="back_left_hip"/>
    <motor joint="back_left_knee"/>
    <motor joint="back_right_hip"/>
    <motor joint="back_right_knee"/>
    <motor joint="front_right_hip"/>
    <motor joint="front_right_knee"/>
  </actuator>
</mujoco>
