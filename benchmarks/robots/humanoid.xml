<mujoco model="humanoid">
  <option timestep="0.005" iterations="4" ls_iterations="4"/>
  <default>
    <joint armature="0.02" damping="2" stiffness="4"/>
    <geom type="capsule" contype="0" conaffinity="0"/>
    <motor ctrlrange="-1 1"/>
    <default class="sole">
      <geom size="0.026" contype="1"/>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="30 30 0.1" conaffinity="1"/>
    <body name="chest" pos="0 0 1.336">
      <freejoint/>
      <geom fromto="0 -0.08 0 0 0.08 0" size="0.075"/>
      <geom fromto="0 -0.06 -0.13 0 0.06 -0.13" size="0.065"/>
      <body name="head" pos="0 0 0.2">
        <geom type="sphere" size="0.095"/>
      </body>
      <body name="belly" pos="0 0 -0.26">
        <joint name="waist_yaw" axis="0 0 1" range="-40 40"/>
        <joint name="waist_pitch" axis="0 1 0" range="-60 30"/>
        <geom fromto="0 -0.06 0 0 0.06 0" size="0.06"/>
        <body name="pelvis" pos="0 0 -0.16">
          <joint name="waist_roll" axis="1 0 0" range="-30 30"/>
          <geom fromto="0 -0.07 0 0 0.07 0" size="0.085"/>
          <body name="left_thigh" pos="0 0.1 -0.05">
            <joint name="left_hip_roll" axis="1 0 0" range="-10 30"/>
            <joint name="left_hip_yaw" axis="0 0 1" range="-40 40"/>
            <joint name="left_hip_pitch" axis="0 1 0" range="-120 25"/>
            <geom fromto="0 0 0 0 0 -0.38" size="0.06"/>
            <body name="left_shin" pos="0 0 -0.42">
              <joint name="left_knee" axis="0 1 0" range="-3 150"/>
              <geom fromto="0 0 0 0 0 -0.34" size="0.048"/>
              <body name="left_foot" pos="0 0 -0.4">
                <joint name="left_ankle_pitch" axis="0 1 0" range="-45 45"/>
                <joint name="left_ankle_roll" axis="1 0 0" range="-35 35"/>
                <geom class="sole" fromto="-0.06 0.03 -0.02 0.15 0.03 -0.02"/>
                <geom class="sole" fromto="-0.06 -0.03 -0.02 0.15 -0.03 -0.02"/>
              </body>
            </body>
          </body>
          <body name="right_thigh" pos="0 -0.1 -0.05">
            <joint name="right_hip_roll" axis="-1 0 0" range="-10 30"/>
            <joint name="right_hip_yaw" axis="0 0 -1" range="-40 40"/>
            <joint name="right_hip_pitch" axis="0 1 0" range="-120 25"/>
            <geom fromto="0 0 0 0 0 -0.38" size="0.06"/>
            <body name="right_shin" pos="0 0 -0.42">
              <joint name="right_knee" axis="0 1 0" range="-3 150"/>
              <geom fromto="0 0 0 0 0 -0.34" size="0.048"/>
              <body name="right_foot" pos="0 0 -0.4">
                <joint name="right_ankle_pitch" axis="0 1 0" range="-45 45"/>
                <joint name="right_ankle_roll" axis="-1 0 0" range="-35 35"/>
                <geom class="sole" fromto="-0.06 0.03 -0.02 0.15 0.03 -0.02"/>
                <geom class="sole" fromto="-0.06 -0.03 -0.02 0.15 -0.03 -0.02"/>
              </body>
            </body>
          </body>
        </body>
      </body>
      <body name="left_upper_arm" pos="0 0.19 0.05">
        <joint name="left_shoulder_roll" axis="1 0 0" range="-20 120"/>
        <joint name="left_shoulder_pitch" axis="0 1 0" range="-140 50"/>
        <geom fromto="0 0 0 0 0 -0.26" size="0.04"/>
        <body name="left_forearm" pos="0 0 -0.29">
          <joint name="left_elbow" axis="0 1 0" range="-140 3"/>
          <geom fromto="0 0 0 0 0 -0.24" size="0.032"/>
          <body name="left_hand" pos="0 0 -0.29">
            <geom type="sphere" size="0.04"/>
          </body>
        </body>
      </body>
      <body name="right_upper_arm" pos="0 -0.19 0.05">
        <joint name="right_shoulder_roll" axis="-1 0 0" range="-20 120"/>
        <joint name="right_shoulder_pitch" axis="0 1 0" range="-140 50"/>
        <geom fromto="0 0 0 0 0 -0.26" size="0.04"/>
        <body name="right_forearm" pos="0 0 -0.29">
          <joint name="right_elbow" axis="0 1 0" range="-140 3"/>
          <geom fromto="0 0 0 0 0 -0.24" size="0.032"/>
          <body name="right_hand" pos="0 0 -0.29">
            <geom type="sphere" size="0.04"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="waist_yaw" gear="50"/>
    <motor joint="waist_pitch" gear="50"/>
    <motor joint="waist_roll" gear="50"/>
    <motor joint="left_hip_roll" gear="50"/>
    <motor joint="left_hip_yaw" gear="40"/>
    <motor joint="left_hip_pitch" gear="110"/>
    <motor joint="left_knee" gear="90"/>
    <motor joint="left_ankle_pitch" gear="25"/>
    <motor joint="left_ankle_roll" gear="20"/>
    <motor joint="left_shoulder_roll" gear="20"/>
    <motor joint="left_shoulder_pitch" gear="20"/>
    <motor joint="left_elbow" gear="25"/>
    <motor joint="right_hip_roll" gear="50"/>
    <motor joint="right_hip_yaw" gear="40"/>
    <motor joint="right_hip_pitch" gear="110"/>
    <motor joint="right_knee" gear="90"/>
    <motor joint="right_ankle_pitch" gear="25"/>
    <motor joint="right_ankle_roll" gear="20"/>
    <motor joint="right_shoulder_roll" gear="20"/>
    <motor joint="right_shoulder_pitch" gear="20"/>
    <motor joint="right_elbow" gear="25"/>
  </actuator>
</mujoco>
